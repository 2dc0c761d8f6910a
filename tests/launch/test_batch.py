"""The input and the output of `baton run`, without a server."""

from pathlib import Path

import pytest

from baton.errors import BadRequest, StartError
from baton.launch.batch.lines import parse_line, read_lines, request_of
from baton.launch.batch.results import open_results


def ids(tmp_path, content, settings=None, **fields):
    (tmp_path / "in").write_bytes(content)
    return [line.id for line in read_lines(tmp_path / "in", settings, fields)]


def test_a_line_keeps_its_id_however_the_file_is_saved_or_rearranged(tmp_path):
    first, again, other = ids(tmp_path, b"a\na\nb")
    assert len({first, again, other}) == 3
    assert ids(tmp_path, b"\xef\xbb\xbfb \r\n\r\na\ra\n") == [other, first, again]
    assert ids(tmp_path, b"\xef\xbb\xbfa\n\xef\xbb\xbfb") == [first, other]
    assert ids(tmp_path, b"a", {"seed": 1}) != [first]


@pytest.mark.parametrize("line", [b"1.wav", b'{"file": "1.wav"}'])
def test_another_recording_of_the_same_name_is_another_line(tmp_path, line):
    for day in ("monday", "tuesday"):
        (tmp_path / day).mkdir()
        (tmp_path / day / "1.wav").write_bytes(b"sound")
    monday = ids(tmp_path / "monday", line)
    assert ids(tmp_path / "monday", line) == monday != ids(tmp_path / "tuesday", line)
    (tmp_path / "monday/1.wav").write_bytes(b"another sound")
    assert ids(tmp_path / "monday", line) != monday


def test_a_recording_that_the_common_fields_name_counts_too(tmp_path):
    (tmp_path / "1.wav").write_bytes(b"sound")
    before = ids(tmp_path, b'{"language": "en"}', file="1.wav")
    (tmp_path / "1.wav").write_bytes(b"another sound")
    assert ids(tmp_path, b'{"language": "en"}', file="1.wav") != before


def test_a_file_in_utf_16_is_refused_whole(tmp_path):
    with pytest.raises(StartError, match="UTF-8"):
        ids(tmp_path, "上\n不".encode("utf-16"))


@pytest.mark.parametrize("text", ["}", "],", "```jsonl", "// exported", '{"scale": 1e999}', "[1]"])
def test_scraps_of_json_are_no_prompts(text):
    with pytest.raises(BadRequest):
        request_of(parse_line(text, Path("in.jsonl")), "draw", {})


def test_a_text_file_may_hold_a_body():
    assert parse_line('{ "prompt": "a" }', Path("in.txt")) == {"prompt": "a"}


@pytest.mark.parametrize("encoding", ["utf-16-le", "latin-1"])
def test_another_encoding_is_named(tmp_path, encoding):
    (tmp_path / "in").write_bytes("un café\nune idée".encode(encoding))
    for line in read_lines(tmp_path / "in", None, {}):
        with pytest.raises(BadRequest, match="UTF-8"):
            parse_line(line.text, tmp_path / "in")


@pytest.mark.parametrize("prompt", ["[photo] a fox", '"Stop," she said.', "{red|blue} circle"])
def test_a_prompt_in_a_text_file_is_not_taken_for_json(prompt):
    assert parse_line(prompt, Path("in.txt")) == prompt


@pytest.mark.parametrize(
    "given", [{"custom_id": "a"}, {"url": "http://elsewhere.test/", "body": {}}, {"url": [], "body": {}}]
)
def test_a_batch_line_needs_a_body_and_one_of_the_routes(given):
    with pytest.raises(BadRequest):
        request_of(given, "chat", {})


def test_results_stay_and_errors_and_a_torn_line_go(tmp_path):
    kept = '{"id": "a", "line": 1, "error": null}\n'
    (tmp_path / "results.jsonl").write_text(
        kept + '{"id": "b", "line": 2, "error": {"message": "No"}}\n{"id": "c", "li'
    )
    with open_results(tmp_path) as results:
        assert results.done == {"a"}
        with pytest.raises(StartError, match="Another run"), open_results(tmp_path):
            pass
    assert (tmp_path / "results.jsonl").read_text() == kept


def test_another_programs_results_are_left_alone(tmp_path):
    (tmp_path / "results.jsonl").write_text('{"score": 1}')
    with pytest.raises(StartError, match="Choose another"), open_results(tmp_path):
        pass
    assert (tmp_path / "results.jsonl").read_text() == '{"score": 1}'
