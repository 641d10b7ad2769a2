import re

import yaml

from broadloom.config import load_config
from broadloom.config.keys import all_keys
from docs import write_config_reference as reference


def test_the_page_is_in_step_with_the_schema():
    assert reference.PAGE.read_text() == reference.page(), "run: python docs/write_config_reference.py"


def test_every_key_is_explained():
    assert [key for key, field in all_keys() if not field.description] == []


def test_the_example_loads():
    (example,) = re.findall(r"```yaml\n(.*?)```", reference.PAGE.read_text(), re.DOTALL)
    assert [source.name for source in load_config(yaml.safe_load(example)).data.validation] == ["news", "code"]
