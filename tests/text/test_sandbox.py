import pytest

from broadloom.errors import BroadloomError
from broadloom.text import sandbox
from broadloom.text.sandbox import SandboxedTemplate

DOUBLING = "{%% set n = namespace(v='ab') %%}{%% for _ in range(99) %%}{%% set n.v = %s %%}{%% endfor %%}{{ n.v }}"
LARGE = "{% set s = 'a' * 10000 %}"


def render(source, **variables):
    return SandboxedTemplate(source).render(variables, ("", ""))


@pytest.fixture
def _low_limits(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    monkeypatch.setattr(sandbox, "MAX_VALUE", 10**6)


@pytest.mark.usefixtures("_low_limits")
@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{{ range(10 ** 9) | list }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' * 10 ** 12 }}",
        "{{ [1] * 10 ** 12 }}",
        "{{ 'a'.ljust(10 ** 12) }}",
        "{{ '%999999999999d' % 1 }}",
        "{{ '%*d' | format(10 ** 12, 1) }}",
        "{{ '{:{}}'.format(1, 10 ** 12) }}",
        "{{ 'a\nb' | indent(10 ** 12) }}",
        "{{ [[1]] | tojson(indent=10 ** 12) }}",
        LARGE + "{{ s.replace('a', s) }}",
        LARGE + "{{ s | replace('a', s) }}",
        LARGE + "{{ s.join(s) }}",
        LARGE + "{{ s | join(s) }}",
        LARGE + "{% for _ in s %}{{ s }}{% endfor %}",
        LARGE + "{% set t %}{% for _ in s %}{{ s }}{% endfor %}{% endset %}",
        *(DOUBLING % step for step in ["n.v + n.v", "n.v ~ n.v", "[n.v, n.v]", "dict(a=n.v, b=n.v)", "n.v | tojson"]),
    ],
)
def test_a_runaway_template_is_stopped(source):
    with pytest.raises(BroadloomError, match="was stopped"):
        render(source, messages=[])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("ok\n{% if %}", "line 2"),
        ("{{ 'a' | center(9) }}", "No filter named 'center'"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ " + "(" * 5000 + " }}", "nested too deeply"),
        ("a" * 300_000, "the limit is"),
    ],
    ids=["syntax", "filter", "include", "nesting", "size"],
)
def test_a_broken_template_is_explained(source, message):
    with pytest.raises(BroadloomError, match=message):
        render(source)


def test_namespaces_that_hold_each_other_are_not_printed():
    doubling = "{% set m = namespace() %}{% set m.a = n.v %}{% set m.b = n.v %}{% set n.v = m %}"
    source = "{% set n = namespace(v=1) %}{% for _ in range(12) %}" + doubling + "{% endfor %}{{ n }}"
    assert render(source) == "<Namespace>"


def test_a_long_conversation_is_within_the_limits():
    messages = [{"content": "word " * 1000}] * 2000
    source = "{% for m in messages[1:] %}{{ '<' + m.content | trim + '>' ~ loop.length }}{% endfor %}"
    assert render(source, messages=messages) == f"<{messages[0]['content'].strip()}>1999" * 1999
