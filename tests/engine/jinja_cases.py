"""Small templates that show how Jinja and Python behave, each on the same variables."""

VARIABLES = {
    "s": " \u3000Héllo, wörld ßİΣ 😀\x1c\n",
    "q": 'it\'s "x" \\ <a&b> \t\x00\x7f\x85\xa0\u200b\u2028\U000e0001é😀\b\f',
    "n": None,
    "xs": [3, 1, 2],
    "words": ["b", "A", "a", "C", "b"],
    "d": {"z": 1, "a": [1, 2.0, None, True], "items": {"k": "v"}, "é": {}, "e": []},
    "people": [{"name": "b", "age": 3, "pet": {"kind": "cat"}}, {"name": "A", "age": 3}, {"name": "c", "age": 1}],
}

EXPRESSIONS = r"""
s; [q]; [s, "it's", 'a"b']; d; n; missing; [missing]; (1,); (); (1, 'a'); true; None; {1: 2, 1.0: 3, none: 4}
1 + 2 * 3 - 4; 7 // 2; -7 // 2; 7 // -2; -7 % 3; 7 % -3; 7 / 2; 4 / 2; 2 ** 10; 2 ** -1; 2 ** 3 ** 2; -2 ** 2; +3; - - 3
7.5 // 2; -7.5 % 2; true + true; 1_000; 0x1f; 0b11; 0o17; 1e3; 1.5E-7; 1e16; 1e15; 0.0001; 0.00001; -0.0; 0.1 + 0.2
1 ~ 2 * 3 ~ n ~ missing; 'a' 'b' "c"; 'ab' * 2; 2 * [1]; 'a' * -1; [1] + xs; (1,) + (2,); 'a' + 'b'|upper
'\n\t\\\'\x41\u00e9\U0001F600\101'; '}}' ~ '%}'; {'a': {'b': 1}}; [1, 2,]; 1 < 2 < 3; 1 < 3 < 2; 1 == 1.0 == true
'a' < 'b'; 'é' > 'z'; [1, 2] <= [1, 3]; [1] >= [1]; (1,) == [1]; d == d.copy(); n != 0; missing == other
9007199254740993 == 9007199254740992.0; 'ö' in s; '' in ''; 'z' in d; 4 not in xs; 1 in missing; not 1 in xs
0 or 'x'; 1 and []; not n; n and n.a.b; 1 if n else 2 if xs else 3; 1 if n; (1 if n) is defined
d.z; d['a'][1]; d.a.1; d.nope; d['items'].k; d.items is callable; n.a; xs[5]; xs[-1]; xs[-4]; xs['a']; s[3]; s[-3]
xs[1:]; xs[:-1]; xs[::-1]; xs[5:]; xs[-9:2]; xs[2:0:-1]; xs[::2]; s[2:7]; s[::-2]; s[-5:]; s[4:2]; xs[n:n]; (1, 2)[1:]
s|length; d|count; missing|length; s|trim; 'xxaxy'|trim('xy'); n|trim; s.strip(); s.lstrip(); s.rstrip('\n\x1c😀')
s.split(); s.split(none, 1); s.rsplit(none, 2); s.split('l'); 'a,b,'.split(',', 1); 'aaa'.rsplit('aa'); ''.split(',')
'a,b,c'.rsplit(sep=',', maxsplit=1); ' '.split(); 'a\r\nb\n\nc\u2028'.splitlines(); '-'.join(words); s.count('l')
s.startswith(' '); s.endswith(('x', '\n')); 'ab'.removeprefix('a'); 'ab'.removesuffix('b'); s.find('w'); s.rfind('l')
s.find('?'); s.replace('l', 'LL'); s|replace('l', '', 2); 'éa'.replace('', '-'); 12|replace(1, 3); 'ab'.count('')
s|upper; s|lower; s.title(); "o'neil-x (y"|title; "o'neil".title(); 'éA b'|capitalize; 'ΣΑΣ Σ'.lower(); n|upper
'12'.isdigit(); ''.isdigit(); ' \n'.isspace(); 'é'.isalpha(); 'a1'.isalnum()
'a1'.islower(); '1'.isupper(); 'A' is upper
'a\n\nb\n'|indent; 'a\n\nb'|indent(2, true); 'a\n\nb'|indent('> ', blank=true); ''|indent(first=true)
'%s %d%% %r %.2f' % ('a', 1, 'b', 2.675); '%s' % xs; '%s-%s'|format(1, n)
'{} {{}} {}'.format(1, xs); '{1}{a}'.format(0, 1, a=2)
q|tojson; q|tojson(ensure_ascii=true); d|tojson; d|tojson(indent=4); d|tojson(indent=0); d|tojson(indent='\t')
d|tojson(separators=(',', ':'), sort_keys=true); {1: (2,), none: 1.0, true: 0}|tojson; d|tojson(true, 2)
q|e; q|e|e; '<' + q|safe + '>'; '<' ~ q|safe; (q|safe|trim|string) + '&'; d|string; 1.0|string + 'x'
missing|default('x'); n|default('x'); ''|d('x', true); missing|default; 0|default(1, boolean=true)
' 12 '|int; '1.9'|int; 'x'|int(7); n|int; -2.7|int; true|int; '0x1'|int; '1e3'|float; 'x'|float; 3|float; 'inf'|float
-3|abs; -0.0|abs; 2.5|round; 2.675|round(2); 3|round; 2.11|round(1, 'ceil'); 2.19|round(1, 'floor')
xs|first; xs|last; []|first; s|list; d|list; missing|list; xs|reverse|list; 'éa'|reverse; xs|join; xs|join(', ')
people|join('/', attribute='name'); xs|sort; words|sort; words|sort(true); words|sort(case_sensitive=true)
people|sort(attribute='age', reverse=true)|map(attribute='name')|list
{'b': 1, 'A': 2}|dictsort; {'b': 1, 'a': 2}|dictsort(by='value')
words|unique|list; xs|min; words|max; people|max(attribute='age'); []|max; xs|sum
people|sum('age', 10); [xs, xs]|sum(start=[])
words|map('upper')|join; words|map('replace', 'b', 'x')|list
people|map(attribute='pet')|list; [xs]|map(attribute='0')|list
people|map(attribute='pet', default=0)|list
people[:1]|map(attribute='pet.kind')|list; n|map('upper')|list; n|select|list
[0, 1, '']|select|list; xs|select('odd')|list; xs|reject('>', 1)|list
people|selectattr('pet')|list; xs|select('in', [1])|first
people|selectattr('age', 'equalto', 3)|list|length; people|rejectattr('pet', 'defined')|list; 'y' if []|select else 'n'
d|items|list; missing|items|list; d.items()|list; d.keys()|list
d.values()|length; d.get('z'); d.get('y'); d.get('y', 2)
range(3)|list; range(5, 0, -2)|list; range(2, 1)|list; range(1, 9, 3)[1]; dict(d, z=2); dict([(1, 2)]); namespace(d).z
6 is divisibleby 3; 6 is divisibleby(4); 2 is even; n is sameas none; 0 is sameas false; 1 is not in xs; 1 is eq 1 and 2
range(1, *[7, 2])|list; dict(y=1, **d); '{}{a}'.format(*'x', **{'a': 1})
strftime_now('%%|%z|') ~ strftime_now('%Y-%m-%d %f')|length; strftime_now is defined
"""

KINDS = "missing, n, true, false, 1, 1.0, s, xs, (1,), d, d.keys(), xs|select, namespace(), range"
TESTS = "defined undefined none boolean true false integer float number string mapping sequence iterable callable"

STATEMENTS = [
    *(f"{{% for x in [{KINDS}] %}}{{{{ x is {test} }}}} {{% endfor %}}" for test in TESTS.split()),
    "",
    "a\r\nb\rc\n\n",
    "{ {x} %} #} }} {",
    "{% if n %}a{% elif missing %}b{% elif xs %}c{% else %}d{% endif %}{% if n: %}a{% else: %}b{% endif %}",
    "{% for x in xs %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last, loop.length,"
    " loop.previtem, loop.nextitem, loop.depth, loop.cycle('a', 'b') }}{% endfor %}",
    "{% for x in xs if x > 1 %}{{ x, loop.last, loop.length }}{% else %}no{% endfor %}{% for x in missing %}"
    "{% else %}no{% endfor %}",
    "{% set ns = namespace(go=true) %}{% for x in xs if ns.go %}{{ x }}{% set ns.go = x > 1 %}{% endfor %}",
    "{% for x in xs %}{% for y in xs %}{% if y == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}{{ x, y }}"
    "{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for x in xs %}{% break %}{% else %}a{% endfor %}{% for x in xs %}{% continue %}{% else %}b{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}={{ v }}{% endfor %}{% for a, (b, c) in [(1, 'xy')] %}{{ c }}{% endfor %}",
    "{% set a, b = 1, 2 %}{% set c = a, %}{{ b, c }}{% for c in 'é😀' %}{{ c }},{% endfor %}{{ c }}",
    "{% set t = 0 %}{% for x in xs %}{{ t }}{% set t = t + x %}{{ t }}{% endfor %}{{ t }}{% if xs %}"
    "{% set t = 9 %}{% endif %}{{ t }}",
    "{% set a = 'x' + 'y' %}{% set b = a + '1' %}{% set c = a + '2' %}{{ a, b, c, b + b }}"
    "{% set a = xs + [4] %}{{ a + [5], a + [6], a }}",
    "{% set g = xs|map('string') %}{{ g|first, g|list, g|list }}",
    "{% set t %} a{{ 1 }}{% set u = 1 %} {% endset %}[{{ t }}{{ u }}]{% set t | trim | upper %} b {% endset %}{{ t }}",
    "{% filter upper|replace('A', '-') %}ab{% endfilter %}{% generation %}c{% set u = 1 %}{% endgeneration %}{{ u }}",
    "{% macro m(a, b=a ~ '!', c=none) %}{{ a, b, c, late, x }}{% set late = 2 %}{% endmacro %}{% set late = 1 %}"
    "{% for x in [1] %}{{ m(1) }}{{ m(c=3, a=2)|length }}{{ m() }}{% endfor %}{{ late }}",
    "{% macro down(k) %}{{ k }}{{ down(k - 1) if k }}{% endmacro %}{{ down(40) }}",
    "{% macro add(ns) %}{% set ns.n = ns.n + 1 %}{% endmacro %}{% set o = namespace(n=0) %}"
    "{{ add(o) ~ add(o) }}{{ o.n }}",
    "{% set range = 2 %}{{ range }}{% if false %}{{ 1|no_such_filter }}{% endif %}",
    "a {%- raw -%} {{ x }} {% if %}\n  {% endraw %}\nb{% raw %}\n{# #}{% endraw +%}\nc",
]

FAILURES = r"""
missing.a; missing[0]; missing + 1; 'a' + missing; 'a' + 1; 'a' + n; [1] + (2,)
1 / 0; 1 % 0; 0 ** -1; -'a'; n < 1; 'a' < 1
1 in n; 1 in 'a'; n|length; xs|select|length; n|list; n[1:]; xs[::0]; missing|tojson; d.keys()|tojson; {(1,): 2}|tojson
''.split(''); '-'.join(xs); [1, 'a']|sort; range(100001); range(1, 2, 0)
xs.append(1); d.pop('z'); n(); '%s %s' % 1; n|items|list
s.startswith(); s|trim(1, 2); 1 +; (1; [1 2]; 'a; a b; a.; 1 ? 2; '\x4'; raise_exception('no'); missing|int
"""


def _printed(lines: str) -> list[str]:
    return ["{{ " + expression + " }}" for line in lines.strip().split("\n") for expression in line.split("; ")]


GOOD = _printed(EXPRESSIONS) + STATEMENTS
BAD = [
    *_printed(FAILURES),
    *[
        "{% if 1 %}",
        "{% endif %}",
        "{% for x in xs %}{% endif %}",
        "{% break %}",
        "{# a",
        "{% raw %}a",
        "{% %}",
        "{{ }}",
    ],
    *["{% set a, b = xs %}", "{% set d.z = 1 %}", "{% macro m() %}{% endmacro %}{{ m(1) }}"],
    "{% if 1 %}{% else %}{% else %}{% endif %}",
]
