import json

import pytest

from strata.errors import StrataError
from strata.runner.config.workload import Request, read_requests


def read(tmp_path, text):
    (path := tmp_path / "requests.jsonl").write_bytes(text.encode())
    return read_requests({"path": str(path)})


def test_each_kind_of_request(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "${x} {{ y }}\u2028?"}]
    lines = [
        {"name": "first", "system": "Be brief.", "prompt": chat[1]["content"]},
        {"messages": chat},
        {"text": "Once"},
        {"ids": [1, 2]},
    ]
    assert read(tmp_path, "\ufeff" + "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)) == [
        Request("first", messages=chat),
        Request("request-2", messages=chat),
        Request("request-3", text="Once"),
        Request("request-4", ids=[1, 2]),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Hello", "line 2 is not JSON"),
        ('{"promt": "a"}', "line 2: .*exactly one of"),
        ('{"prompt": "a", "text": "b"}', "exactly one of"),
        ('{"text": "a", "system": "b"}', "'system' has no meaning"),
        ('{"prompt": 5}', "prompt must be text"),
        ('{"prompt": "\\ud83d"}', "surrogate"),
        ('{"ids": [1.5]}', "list of integers"),
        ('{"messages": [{"role": "user"}]}', "content must be text"),
        ('{"name": "a", "text": "b"}', "2 requests named 'a'"),
    ],
)
def test_a_bad_request_is_named(tmp_path, line, message):
    with pytest.raises(StrataError, match=message):
        read(tmp_path, '{"name": "a", "text": "fine"}\n' + line)
