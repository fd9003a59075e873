"""Untidy histories, as real clients send them. Each text, argument and tool has a word with Zq."""

import json
import re


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, arguments=None, **more):
    function = {"name": "Zqweather", "arguments": arguments or json.dumps({"city": f"Zqcity{number}"})}
    return {"id": f"call_{number}", "type": "function", "function": function, **more}


def calls(*made, content=None):
    return said("assistant", content, tool_calls=list(made))


def result(number, **more):
    return said("tool", f"Zqresult{number}", **{"tool_call_id": f"call_{number}", **more})


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def words(*values):
    return set(re.findall(r"Zq[a-z]+\d?", json.dumps(values)))


_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
TOOLS = [
    {"type": "function", "function": {"name": "Zqweather", "description": "Zqabout", "parameters": _CITY}},
    {"type": "function", "function": {"name": "Zqtime"}},
]
SYSTEM, DEVELOPER = said("system", "Zqsystem"), said("developer", "Zqdeveloper")
USER, REPLY, NEXT = said("user", "Zquser"), said("assistant", "Zqreply"), said("user", "Zqnext")

HISTORIES = {
    "tidy": [SYSTEM, USER, REPLY, NEXT],
    "system and developer": [SYSTEM, DEVELOPER, USER],
    "developer and systems": [DEVELOPER, SYSTEM, said("system", "Zqmore"), USER],
    "late system": [SYSTEM, USER, REPLY, said("system", "Zqlate"), NEXT],
    "last developer": [USER, DEVELOPER],
    "only system": [SYSTEM],
    "two users": [USER, NEXT],
    "two replies": [USER, REPLY, said("assistant", "Zqagain"), NEXT],
    "assistant first": [REPLY, USER],
    "greeting": [SYSTEM, REPLY, USER],
    "assistant last": [USER, REPLY],
    "null and empty": [said("system", None), USER, said("assistant", None), said("user", ""), REPLY, NEXT],
    "parts": [said("system", parts("Zqa ", "Zqb")), said("user", parts("Zqc ", "Zqd"))],
    "refusal part": [USER, said("assistant", [{"type": "refusal", "refusal": "Zqno"}]), NEXT],
    "refusal": [USER, said("assistant", None, refusal="Zqno"), NEXT],
    "reasoning": [USER, REPLY | {"reasoning_content": "Hm."}, NEXT],
    "thinking in the text": [USER, said("assistant", "<think>Hm.</think>Zqreply"), NEXT],
    "call": [SYSTEM, USER, calls(call(1)), result(1)],
    "call with reasoning": [USER, calls(call(1), content="Zqlook") | {"reasoning_content": "Hm."}, result(1)],
    "text and call": [USER, calls(call(1), content="Zqlook"), result(1), REPLY, NEXT],
    "parallel calls": [USER, calls(call(1), call(2)), result(2), result(1)],
    "calls in turn": [USER, calls(call(1)), result(1), calls(call(2)), result(2)],
    "user after result": [SYSTEM, USER, calls(call(1)), result(1), NEXT],
    "system after result": [USER, calls(call(1)), result(1), SYSTEM],
    "user before result": [USER, calls(call(1)), NEXT, result(1)],
    "call without result": [USER, calls(call(1)), NEXT],
    "result without call": [USER, result(1)],
    "result first": [result(1), USER],
    "result of another call": [USER, calls(call(1)), result(7)],
    "odd ids": [
        USER,
        calls(call(1, id="é 1"), call(2, id=2)),
        result(1, tool_call_id="é 1"),
        result(2, tool_call_id=2),
    ],
    "no ids": [
        USER,
        calls(call(1, id=None), call(2, id="")),
        result(1, tool_call_id=None),
        result(2, tool_call_id=""),
    ],
    "equal ids": [USER, calls(call(1), call(2, id="call_1")), result(1), result(2, tool_call_id="call_1")],
    "cut arguments": [USER, calls(call(1, '{"path": "Zqa')), result(1)],
    "arguments in a list": [USER, calls(call(1, '["Zqa"]')), result(1), NEXT],
    "legacy function": [
        USER,
        said("assistant", None, function_call=call(1)["function"]),
        said("function", "Zqresult", name="Zqweather"),
    ],
}
