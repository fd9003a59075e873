"""Short chat templates, each with a habit of a published one that loses text or refuses a history."""

_OPEN = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
_TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
_CALLS = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"


def _turns(body="{{ m.content }}" + _CALLS, *, of="messages", check="", tools=_TOOLS):
    turn = "<|start|>{{ m.role }}\n" + body + "<|end|>"
    return tools + "{% for m in " + of + " %}" + check + turn + "{% endfor %}" + _OPEN


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('Not in this order') }}{% endif %}"


TEMPLATES = {
    "takes all": _turns(),
    "knows no tools": _turns("{{ m.content }}", tools=""),
    "has tools as a message's key": _turns("{{ m.content }}{{ m['tools'] }}", tools=""),
    "only announces tools": _turns(tools="{{ 'You have tools.' if tools }}"),
    "needs whole tools": _turns(
        tools="{% for t in tools or () %}{{ t.function.name + t.function.description }}{% endfor %}"
    ),
    "skips later system messages": _turns(
        of="messages[:1] + messages[1:] | rejectattr('role', '==', 'system') | list"
    ),
    "refuses later system messages": _turns(check=_refuse("m.role == 'system' and not loop.first")),
    "refuses any system message": _turns(check=_refuse("m.role == 'system'")),
    "needs a user": _refuse("'user' not in messages | map(attribute='role')") + _turns(),
    "alternates": _turns(
        "{{ m.content }}", check=_refuse("(m.role == 'user') != loop.index is odd"), tools=""
    ),
    "alternates around calls": (
        "{% for m in messages if m.role not in ('system', 'tool') and not m.tool_calls %}"
        + _refuse("(m.role == 'user') != loop.index is odd")
        + "{% endfor %}"
        + _turns()
    ),
    "refuses empty messages": _turns(check=_refuse("not m.content and not m.tool_calls")),
    "skips the text beside a call": _turns("{{ m.content if not m.tool_calls }}" + _CALLS),
    "takes one call": _turns(check=_refuse("m.tool_calls and m.tool_calls[1:]")),
    "skips calls after the first": _turns("{{ m.content }}{{ m.tool_calls[0] | tojson if m.tool_calls }}"),
    "iterates arguments": _turns(
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
        "{% for key, value in c.function.arguments | items %} {{ key }}={{ value }}{% endfor %}{% endfor %}"
    ),
    "adds arguments": _turns(
        "{{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function.name + ' ' + c.function.arguments }}{% endfor %}"
    ),
    "finds results by their call": _turns(
        "{{ m.content }}" + _CALLS + "{% for c in m.tool_calls %}"
        "{{ messages | selectattr('tool_call_id', '==', c.id) | join(' ', 'content') }}{% endfor %}",
        of="messages if m.role != 'tool'",
    ),
    "reads only parts": _turns("{% for part in m.content %}{{ part.text }}{% endfor %}" + _CALLS),
}
