import re
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from broadloom.errors import BroadloomError
from broadloom.generation.heat_map import HeatMap
from broadloom.generation.recall import ANSWER_TOKENS, FACT, QUESTION, Haystack, measure_recall
from broadloom.text import Completion, encode_examples
from tests.text.folders import load, write_folder

TEXT = "trainé " * 9000 + "TESTING" * 1000
BYTES = load("bytes")


def test_the_fact_lies_at_its_depth_in_a_prompt_of_the_right_length():
    haystack = Haystack(TEXT, BYTES, "test")
    for depth in (0, 0.25, 1):
        trial = haystack.hide(1000, depth)
        before, after = BYTES.decode(trial.prompt).removesuffix(QUESTION).split(FACT.format(trial.key))
        assert len(trial.prompt) == 1000 - ANSWER_TOKENS
        assert len(before) == round(depth * len(before + after))


def test_training_shares_no_key_and_no_text_with_the_test():
    train, test = Haystack(TEXT, BYTES, "train"), Haystack(TEXT, BYTES, "test")
    assert sorted([*train.keys, *test.keys]) == list(range(10_000, 100_000))
    for record in train.examples(500, 100):
        assert "TESTING" not in record["prompt"] and int(record["completion"]) not in test.keys
        assert FACT.format(record["completion"].strip()) in record["prompt"]
    assert not any("train" in BYTES.decode(test.hide(500, 0.5).prompt) for _ in range(100))


def test_only_training_favours_keys_that_repeat_digits():
    def share_with_three_digits_or_fewer(part):
        haystack = Haystack(TEXT, BYTES, part)
        return sum(len(set(str(haystack.hide(100, 0).key))) <= 3 for _ in range(2000)) / 2000

    assert share_with_three_digits_or_fewer("test") == pytest.approx(0.194, abs=0.03)  # as among all numbers
    assert share_with_three_digits_or_fewer("train") > 0.5


@pytest.mark.parametrize("name", ["bytes", "trained"])
def test_examples_fit_their_length(tmp_path, name):
    tokenizer = BYTES if name == "bytes" else load(write_folder(tmp_path))
    records = Haystack(TEXT, tokenizer, "train").examples(300, 40)
    lengths = [len(one.ids) for one in encode_examples(tokenizer, [Completion(**record) for record in records])]
    assert min(lengths) < 150 and 295 < max(lengths) <= 300


def test_a_reader_with_a_short_memory_is_scored_by_depth():
    def generate(prompts, *_, **__):
        return [SimpleNamespace(text=" ".join(re.findall(r"\d+", BYTES.decode(ids[-400:])))) for ids in prompts]

    reader, haystack = SimpleNamespace(generate=generate), Haystack(TEXT, BYTES, "test")
    assert measure_recall(reader, haystack, 1000, [0, 0.5, 0.75, 1], trials=3) == [0, 0, 1, 1]
    trial = haystack.hide(100, 0)
    assert [trial.is_answered_by(form.format(trial.key)) for form in (" {}.", "{}0", "7 or {}")] == [True, False, False]


def test_too_short_a_length_is_refused_and_too_short_a_text_is_reported(caplog):
    haystack = Haystack(TEXT, BYTES, "test")
    with pytest.raises(BroadloomError, match="can't hold the fact"):
        haystack.check(20)
    haystack.check(9000)
    assert len(haystack.hide(9000, 0.5).prompt) == 9000 - ANSWER_TOKENS
    assert "repeats" in caplog.text


def test_the_picture_keeps_a_name_as_text_and_never_rounds_up_to_100():
    picture = ElementTree.fromstring(HeatMap("<b>&", [64], [0, 1], 1000, [[0.999, 0.29]]).svg())
    assert {"<b>&", "99", "29"} <= {element.text for element in picture}
