from typing import Literal

import pytest
from pydantic import Field, model_validator

from lidar_seg_ros import InputError
from lidar_seg_ros.common.config import StrictModel, read_json, read_yaml


class Settings(StrictModel, frozen=True):
    steps: int = Field(default=1, ge=1)
    rate: float = 0
    enabled: bool = False
    mode: Literal["shape", "raw"] = "shape"
    ids: dict[str, list[int | str]] = Field(default={})
    colour: tuple[int, int] = (0, 0)

    @model_validator(mode="after")
    def _check_rate(self):
        if self.rate > 1:
            raise ValueError("rate is too high")
        return self


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_yaml_reads_numbers_as_decimal(tmp_path, encoding):
    (tmp_path / "a.yaml").write_text("steps: 040\r\nrate: 1e-3\r\nenabled: yes\r\nids: {no: [010, 09]}", encoding)
    assert read_yaml(tmp_path / "a.yaml", Settings) == Settings(steps=40, rate=0.001, enabled=True, ids={"no": [10, 9]})


def test_read_yaml_allows_overriding_merged_key(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &base {x: 1, y: 2}\nb: {<<: *base, x: 3}")
    assert read_yaml(tmp_path / "a.yaml", dict)["b"] == {"x": 3, "y": 2}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("steps: 1\nsteps: 2", "line 2: duplicate key 'steps': expected each key once"),
        ("ids: {a: [1], a: [2]}", "line 1: duplicate key 'a': expected each key once"),
        ("ids: {<<: {b: [1]}, a: [1], a: [2]}", "line 1: duplicate key 'a': expected each key once"),
        ("steps: 0", "steps: expected a number of 1 or more, got 0"),
        ("steps:", "steps: expected an integer, got no value"),
        ("rate: 0,5", "rate: expected a number, got '0,5'"),
        ("rate: .nan", "rate: expected a finite number, got nan"),
        ("rate: 2", "rate is too high"),
        ("step: 1", "step: unknown key (did you mean steps?)"),
        ("mode: plain", "mode: expected 'shape' or 'raw', got 'plain'"),
        ("ids: {a: [1, 2.5]}", "ids: a: item 2: expected an integer or text, got 2.5"),
        ("colour: [1]", "colour: item 2: expected a value, got none"),
        ("- steps", "expected a mapping of keys to values, got ['steps']"),
    ],
)
def test_read_yaml_names_key_and_value_of_error(tmp_path, text, expected):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError) as error:
        read_yaml(tmp_path / "a.yaml", Settings)
    assert str(error.value) == f"{tmp_path / 'a.yaml'}: {expected}"


@pytest.mark.parametrize("read", [read_yaml, read_json])
@pytest.mark.parametrize(("content", "message"), [(b'{"a":\n[1}', "line 2, column 3"), (b'"caf\xe9"', "UTF-8")])
def test_readers_locate_syntax_error(tmp_path, read, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a", object)
