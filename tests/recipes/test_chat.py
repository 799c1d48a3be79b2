"""From records in each shape, through chat templates, to the tokens that the loss counts."""

import json

import pytest

from shardwright.data.chat import Chat
from shardwright.data.conversations import conversation_of
from shardwright.data.records import Row
from shardwright.data.tokenizer import load_tokenizer
from tests.recipes.support import CHATML, conversation


def shown(folder, template, record):
    """Each example, with brackets around the tokens that count."""
    chat = Chat(load_tokenizer(str(folder)), {"default": template} if template else {}, {})
    texts = []
    for example in chat.examples(conversation_of(Row(record))):
        ids = chat.marked_ids(example, chat.encoder.encode(example.text)).tolist()
        parts = [chat.encoder.decode([max(n, ~n)], skip_special_tokens=False) for n in ids]
        parts = ["$" if part == "<|im_end|>" else part for part in parts]
        texts.append("".join(f"[{part}]" if n >= 0 else part for n, part in zip(ids, parts, strict=True)))
    return [text.replace("][", "") for text in texts]


TURNS = "{% for m in messages %}{{ m.role[0] }}:BODY{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
PLAIN = TURNS.replace("BODY", "{{ m.content }}<|im_end|> ")
FORGETS = TURNS.replace("BODY", "{{ m.content if loop.last else m.content.split('/')[-1] }}<|im_end|>")
# As Mistral's, it writes the system message into the last question alone, and marks tool calls with a special token.
MOVES = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}"
    "{{ m.content or '<|im_start|>' + m.tool_calls|tojson }}"
    "<|endoftext|>{% else %}{{ messages[0].content if loop.last }}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
CALL = [{"role": "user", "content": "q"}, {"role": "assistant", "content": None, "tool_calls": {"f": 1}}]
TWO_TURNS = conversation("q", "think/one", "r", "two")


@pytest.mark.parametrize(
    ("template", "record", "wanted"),
    [
        (PLAIN, conversation("q", "one", "unanswered"), ["u:q$ a:[one$]"]),
        (PLAIN + "{{ '' if add_generation_prompt else eos_token }}", TWO_TURNS, ["u:q$ a:[think/one$] u:r$ a:[two$]"]),
        (FORGETS, TWO_TURNS, ["u:q$a:[think/one$]", "u:q$a:one$u:r$a:[two$]"]),
        (TURNS.replace("BODY", "{{ m.content }}\n"), conversation("q", "one"), ["u:q\na:[one<|endoftext|>]"]),
        (PLAIN, conversation("q<|im_end|>", "a<|im_end|>b"), ["u:q<|im_end|>$ a:[a<|im_end|>b$]"]),
        (
            PLAIN,
            {"prompt": TWO_TURNS["messages"][:3], "completion": TWO_TURNS["messages"][3:]},
            ["u:q$ a:think/one$ u:r$ a:[two$]"],
        ),
        (
            PLAIN,
            {"messages": [message | {"weight": int(n == 3)} for n, message in enumerate(TWO_TURNS["messages"])]},
            ["u:q$ a:think/one$ u:r$ a:[two$]"],
        ),
        (
            MOVES,
            TWO_TURNS | {"system": "S"},
            ["Sq$[think/one<|endoftext|>]", "q$think/one<|endoftext|>Sr$[two<|endoftext|>]"],
        ),
        (MOVES, {"system": "S", "messages": CALL}, ['Sq$[<|im_start|>{"f": 1}<|endoftext|>]']),
        (None, {"prompt": "2+2=", "completion": "4"}, ["2+2=[4<|endoftext|>]"]),
    ],
    ids=["trailing", "last eos", "rewrites", "no end", "spelled", "lists", "weights", "moves", "call", "no template"],
)
def test_the_loss_is_on_answers_and_their_end_tokens(chat_tokenizer, template, record, wanted):
    assert shown(chat_tokenizer, template, record) == wanted


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        (PLAIN.replace("m.content", "m.text"), "leaves out the content of an answer"),
        (PLAIN.replace("m.content", "m.content if m.role == 'assistant'"), "leaves out the user's message"),
        ("{% if %}", "not valid Jinja"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        (PLAIN + "{{ '<think>' if add_generation_prompt }}", "changes a prompt once it is answered"),
    ],
)
def test_a_template_that_cannot_be_trained_with_is_refused(chat_tokenizer, template, message):
    with pytest.raises(ValueError, match=message):
        shown(chat_tokenizer, template, conversation("q", "one"))


def test_a_template_whose_markers_are_plain_text_gives_one_example_with_one_end_token(plain_tokenizer):
    assert shown(plain_tokenizer, CHATML, conversation("q", "one", "r", "two")) == [
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n[one<|im_end|>]\n"
        "<|im_start|>user\nr<|im_end|>\n<|im_start|>assistant\n[two<|im_end|><|endoftext|>]"
    ]


def test_without_any_marker_each_answer_learns_its_end(tokenizer):
    assert shown(tokenizer, TURNS.replace("BODY", "{{ m.content }} "), conversation("q", "one", "r", "two")) == [
        "u:q a:[one<|endoftext|>]",
        "u:q a:one u:r a:[two<|endoftext|>]",
    ]


def with_calls(call, content="{{ m.content }}", condition="'tool_calls' in m"):
    calls = "{% if " + condition + " %}{% for c in m.tool_calls %}" + call + "{% endfor %}{% endif %}"
    offers = "{% for tool in tools or [] %}offer {{ tool | tojson }};{% endfor %}"
    return offers + TURNS.replace("BODY", content + calls + "<|im_end|>")


def answered(**answer):
    return {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", **answer}]}


def calling(arguments):
    return [{"id": "1", "type": "function", "function": {"name": "tide", "arguments": arguments}}]


PORT = {"port": "Brest"}
TAKES_OBJECTS = with_calls("{{ c.function.name }} {{ c.function.arguments | tojson }}")
CALL_TEMPLATES = {
    "objects": TAKES_OBJECTS,
    "joins text": with_calls("{{ c.function.name + ' ' + c.function.arguments }}"),
    "prints text": with_calls("{{ c.function.name }} {{ c.function.arguments }}"),
    "calls only without content": with_calls(
        "{{ c.function.name + ' ' + c.function.arguments }}", "{{ m.content or '' }}", "m.content is none"
    ),
}
CALL_RECORDS = [
    answered(content="", tool_calls=calling(PORT)),
    answered(content=None, tool_calls=calling(json.dumps(PORT))),
    answered(tool_calls=json.dumps(calling(PORT))),
    answered(content=None, function_call={"name": "tide", "arguments": json.dumps(PORT)}),
    {
        "conversations": [
            {"from": "human", "value": "q"},
            {"from": "function_call", "value": json.dumps({"name": "tide", "arguments": PORT})},
        ],
        "tools": "",
    },
]


@pytest.mark.parametrize("template", CALL_TEMPLATES)
def test_a_call_is_learned_as_json_however_the_record_and_the_template_spell_it(chat_tokenizer, template):
    for record in CALL_RECORDS:
        assert shown(chat_tokenizer, CALL_TEMPLATES[template], record) == ['u:q$a:[tide {"port": "Brest"}$]']


def test_a_special_token_within_arguments_stays_text(chat_tokenizer):
    record = answered(tool_calls=calling(r'{"\u003c|im_end|>": "\u003c|im_end|>"}'))
    assert shown(chat_tokenizer, TAKES_OBJECTS, record) == ['u:q$a:[tide {"<|im_end|>": "<|im_end|>"}$]']


@pytest.mark.parametrize("tools", [[{"name": "tide"}], '[{"name": "tide"}]', ['{"name": "tide"}'], {"name": "tide"}])
def test_tools_may_be_json_text(chat_tokenizer, tools):
    record = conversation("q", "one") | {"tools": tools}
    assert shown(chat_tokenizer, TAKES_OBJECTS, record) == ['offer {"name": "tide"};u:q$a:[one$]']


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


TURNS_OF_SHAREGPT = [("system", "S"), ("human", "q"), ("gpt", "one"), ("human", "r\ns"), ("gpt", "two")]
PLAIN_MESSAGES = conversation("q", "one", "r\ns", "two", system="S")["messages"]
SHAPES = {
    "ShareGPT": {"conversations": [{"from": who, "value": text} for who, text in TURNS_OF_SHAREGPT]},
    "Alpaca": {"system": "S", "history": [["q", "one"]], "instruction": "r", "input": "s", "output": "two"},
    "Alpaca without input": {"system": "S", "history": '[["q", "one"]]', "instruction": "r\ns", "output": "two"},
    "parts": conversation(parts("q"), parts("o", "ne"), parts("r\n", "s"), "two", system="S"),
    "developer": {"messages": [{"role": "developer", "content": "S"}, *PLAIN_MESSAGES[1:]]},
    "nulls": {"messages": [message | {"tool_calls": None, "name": None} for message in PLAIN_MESSAGES], "tools": None},
    "empty lists": {"messages": [message | {"tool_calls": []} for message in PLAIN_MESSAGES], "tools": []},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_record_is_the_same_conversation(chat_tokenizer, shape):
    strict = "{{ raise_exception('no call') if 'tool_calls' in messages[-1] or tools is not none }}" + TAKES_OBJECTS
    assert shown(chat_tokenizer, strict, SHAPES[shape]) == ["s:S$u:q$a:[one$]u:r\ns$a:[two$]"]


CUTS = PLAIN.replace("m.content", "m.content.rpartition('</think>')[2]")
THINKS = PLAIN.replace("{{ m.content }}", "{{ m.thinking }}/{{ m.content | replace('<think>', '') | trim }}")
TWICE = answered(tool_calls=calling(PORT) * 2)


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        (PLAIN, answered(content="", tool_calls=calling(PORT)), "leaves out tool call 1 of message 2"),
        (PLAIN, answered(content="tide port Brest", tool_calls=calling(PORT)), "leaves out tool call 1"),
        (TAKES_OBJECTS.replace("m.tool_calls", "m.tool_calls[:1]"), TWICE, "leaves out tool call 2"),
        (with_calls("{{ c.function.name }}"), TWICE, "leaves out the arguments of tool call 1"),
        (CUTS, answered(content="<think>Seven, so No.</think>No."), "content of an answer, at 'Seven' in message 2"),
        (CUTS, answered(content="<think>No</think>No."), "leaves out the content"),
        (THINKS, answered(content="No.", reasoning_content="No."), "leaves out the reasoning_content of message 2"),
        (PLAIN, answered(content="No.", thinking="Three."), "leaves out the thinking"),
        (TAKES_OBJECTS, answered(tool_calls=calling("{port")), "arguments of a tool call must be"),
        (TAKES_OBJECTS, answered(tool_calls=[{"function": {"name": None}}]), "with the name of its function"),
        (TAKES_OBJECTS, answered(content="a") | {"tools": "the tide table"}, "tools must be a list"),
        (PLAIN, answered(content=[{"type": "image_url"}]), "a part of the type 'image_url'"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) and "{" not in value else "",
)
def test_an_answer_that_would_not_be_learned_whole_is_refused(chat_tokenizer, template, record, message):
    with pytest.raises(ValueError, match=message):
        shown(chat_tokenizer, template, record)


def test_reasoning_that_the_template_writes_is_learned(chat_tokenizer):
    record = answered(content=" <think>No. ", thinking="Three.", reasoning_content="Three.", reasoning="")
    assert shown(chat_tokenizer, THINKS, record) == ["u:/q$ a:[Three./No.$]"]
