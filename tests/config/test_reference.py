from broadloom.config.keys import all_keys
from docs import write_config_reference as reference


def test_the_page_is_in_step_with_the_schema():
    assert reference.PAGE.read_text() == reference.page(), "run: python docs/write_config_reference.py"


def test_every_key_is_explained():
    assert [key for key, field in all_keys() if not field.description] == []
