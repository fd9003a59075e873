import tracemalloc

import jinja2
import pytest

from forerun.errors import ForerunError
from forerun.text.chat.conversation import render
from forerun.text.template import sandbox
from forerun.text.template.chat_template import ChatTemplate

HELLO = [{"role": "user", "content": "Hello"}]
BIG = "{% set big = 'ab' * 400000 %}{% set ns = namespace(x='ab', l=[]) %}"
# A list or a tuple that prints as 2**60 items.
SHARED = "{% set ns = namespace(x=(1,)) %}{% for i in range(60) %}{% set ns.x = (ns.x, ns.x) %}{% endfor %}"


def repeated(body):
    return BIG + "{% for i in range(99999) %}" + body + "{% endfor %}"


def rendered(source, messages=HELLO, **variables):
    return ChatTemplate({"default": source}, {}).render(messages, variables)


@pytest.mark.parametrize(
    "source",
    [
        repeated("{% for j in range(99999) %}{% endfor %}"),
        repeated("{% for j in big if false %}{% endfor %}"),
        repeated("{{ range(99999) | reject | list }}"),
        repeated("{{ 'c' in big }}"),
        repeated("{% set part = big[1:] %}"),
        BIG + "{{ (big + big).rfind('c' + big, 0, 9 ** 9) }}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for x in [1, 2] recursive %}{% if loop.depth < 60 %}{{ loop([1, 2]) }}{% endif %}{% endfor %}",
        "{{ [1] | slice(10 ** 12) | list }}",
        "{{ ([[1]] * 25000) | sum(start=[]) }}",
        *(
            SHARED + "{{ " + expression + " }}"
            for expression in [
                *("ns", "ns.x ~ ''", "ns.x | string", "ns.x | tojson", "'%s' % [ns.x]", "{ns.x: 1} | length"),
                *("{}[ns.x]", "{}.get(ns.x)", "ns.x in {}", "ns.x < ns.x", "raise_exception(ns.x)"),
            ]
        ),
    ],
)
def test_a_template_that_would_run_on_is_refused(source):
    with pytest.raises(ForerunError, match=r"\AThe chat template (takes|makes|writes) .*raw=True\.\Z"):
        rendered(source)


@pytest.mark.parametrize(
    "source",
    [
        repeated("{{ big }}"),
        repeated("x" * 1000),
        "{% set text %}" + repeated("{{ big }}") + "{% endset %}",
        *(repeated(f"{{% set ns.x = {x} %}}") for x in ("ns.x + ns.x", "ns.x ~ ns.x", "[ns.x, ns.x] | join")),
        repeated("{% set ns.l = ns.l + [big ~ i] %}"),
        repeated("{% set ns.l = ns.l + ns.l + [1] %}"),
        repeated("{% set ns.x = (ns.x | int(3)) * (ns.x | int(3)) %}"),
        "{% autoescape 'a' * 10 ** 8 %}{% endautoescape %}",
        "{% filter center(100000000) %}a{% endfilter %}",
        *(
            BIG + "{{ " + expression + " }}"
            for expression in [
                *("'a' * 100000000", "10 ** 8 * [0]", "9 ** (9 ** 9)", "'a'.encode() * 10 ** 8"),
                *(
                    "'a' | center(100000000)",
                    "'a'.ljust(10 ** 8)",
                    "'a'.zfill(10 ** 8)",
                    "'\t'.expandtabs(10 ** 8)",
                ),
                *("big | replace('a', big)", "big.replace('', big)", "big | replace(new=big, old='a')"),
                *("big | join(big)", "big.join(big)", "range(999) | map('string') | join(d=big)"),
                *("'a\nb' | indent(10 ** 8)", "('a\n' * 999) | indent(big)", "big.translate({97: big})"),
                *(
                    "'%100000000d' % 1",
                    "'%*d' % (10 ** 8, 1)",
                    "'%.100000000f' | format(1)",
                    "'%99999999d' is odd",
                    "'%%%100000000d' % 1",
                    "'%((a)b)100000000d' % {'(a)b': 1}",
                ),
                *("'{:100000000}'.format(1)", "'{:{}}'.format(1, 10 ** 8)", "('{0}' * 999).format(big)"),
                *("[[1]] | tojson(indent=10 ** 8)", "range(999) | list | tojson(separators=(big, big))"),
                *("[1] | batch(10 ** 8, 0) | list", "1 | round(-(10 ** 8))", "[big] * 999"),
                *("range(999) | map('center', 10 ** 6) | list", "big | wordwrap(1, wrapstring=big)"),
            ]
        ),
    ],
    ids=lambda source: source[-60:],
)
def test_a_huge_value_is_refused_before_it_is_made(source):
    tracemalloc.start()
    try:
        with pytest.raises(
            ForerunError, match=r"\AThe chat template (takes|makes|writes|holds) .*raw=True\.\Z"
        ):
            rendered(source)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_a_requests_variable_cannot_make_a_huge_value():
    with pytest.raises(ForerunError, match="makes a value"):
        rendered("{{ messages | tojson(indent=width) }}", width=10**9)


def test_a_template_has_a_largest_size():
    with pytest.raises(ForerunError, match="over 250,000 characters"):
        rendered("{{ 1 }}" * 40_000)


def test_no_repair_is_tried_on_a_template_that_ran_out_of_steps(monkeypatch):
    budgets, real = [], sandbox.Budget
    monkeypatch.setattr(sandbox, "Budget", lambda variables: budgets.append(1) or real(variables))
    with pytest.raises(ForerunError, match="steps"):
        render(ChatTemplate({"default": repeated("{{ 'c' in big }}")}, {}), HELLO, {})
    assert len(budgets) == 1


@pytest.mark.parametrize(
    ("count", "size"), [(1, 16_000_000), (300, 5000), (600, 1)], ids=["one", "long", "many"]
)
def test_a_template_may_scan_and_copy_the_whole_chat_for_each_message(count, size):
    source = (
        "{% set ns = namespace(text='') %}{% for m in messages %}"
        "{% for later in messages[loop.index:] if later.role == 'tool' %}!{% endfor %}"
        "{% set ns.text = ns.text + '<' + m.content.split('</think>')[-1] | trim | replace('b', 'c') ~ '>' %}"
        "{% endfor %}{{ ns.text }}"
    )
    assert rendered(source, [{"role": "user", "content": "a" * size}] * count) == f"<{'a' * size}>" * count


@pytest.mark.parametrize(
    "source",
    [
        """{{ '{"a": {"b": %5s}}' % 1 }}{{ '{:>4} 5% *'.format('a') }}{{ '%s-%s' | format(1, 2) }}""",
        "{{ '**(%s)**' | format('a') }}{{ 'f(x) 99999999 %d, 5%% * 2' % 1 }}{{ '%(a)3s' % {'a': 1} }}",
        "{{ '{:*^9}|{:*>4}'.format('a', 1) }}",
        "{% for i in 'abc' %}{{ loop | attr('index') }}{{ '{0.last}'.format(loop) }}{{ i }}{% endfor %}",
        "{% set x = 'a b' * 30000 %}{{ x.rfind('a', 0, x | length) }}{{ x.rsplit(' ', 90000) | length }}",
        "{% for m in messages | reverse %}{{ loop.cycle('a', 'b') ~ loop.length ~ nothing ~ m }}{% endfor %}",
        "{% for i in range(99999) %}{{ i }}{% if i is odd and i > 2 %}{% break %}{% endif %}{% endfor %}",
        "{% macro f(a) %}<{{ caller(a) }}>{% endmacro %}{% call(x) f(2) %}{{ x ** 3 }}{% endcall %}",
        "{% set x | upper | indent(2, true) %}a\nb{% endset %}{{ x[::-1] }}{{ 1 < 2 < 3 }}",
        "{{ ', '.join(messages | map(attribute='role')) }}{{ messages[0] | dictsort }}{{ 2.55 | round(1) }}",
        "{% for k, v in messages[0].items() if k not in ['x'] %}{{ {k: v}.get(k) }}{% else %}-{% endfor %}",
    ],
)
def test_the_budget_changes_no_text(source):
    plain = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).from_string(source)
    assert rendered(source) == plain.render(messages=HELLO)
