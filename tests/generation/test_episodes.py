"""Turns and tool calls. The model's choices are scripted, and all else is real."""

import json
import runpy
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import ROOT, lively

from minimind_ds.config.replies import Sampling
from minimind_ds.data.read.documents import Conversation
from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.data.tokenize.tokenizer_training import train_tokenizer
from minimind_ds.errors import InputError
from minimind_ds.generation.decoding import Batch, Decoder
from minimind_ds.generation.episode import Request
from minimind_ds.generation.local import LocalBackend
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.transformer import Transformer
from minimind_ds.rewards import answer
from minimind_ds.rewards.built_in import think
from minimind_ds.tools.calls import require_tool_template
from minimind_ds.tools.toolbox import Toolbox

FILE = str(Path(__file__).with_name("user_tools.py"))
MODEL = Transformer(PRESETS["tiny"], lively(PRESETS["tiny"]))
QUESTION = [{"role": "user", "content": "the row"}]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def published(name):
    trl = pytest.importorskip("trl")
    return (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()


def template_of(name, tokenizer):
    if name == "as minimind-3":  # every turn has a thought, and the prompt opens one or gives an empty one
        opening, _, _ = tokenizer.chat_template.rpartition("{%- endif")
        opening = opening.replace("if message.reasoning_content", "if true")
        opening = opening.replace("+ message.reasoning_content +", "+ (message.reasoning_content or '') +")
        return opening + "{{- '<think>\\n' + ('' if open_thinking else '\\n</think>\\n\\n') -}}{%- endif -%}"
    return tokenizer.chat_template if name == "ours" else published(name)


@pytest.fixture(scope="module")
def toolbox():
    with closing(Toolbox(["calculator", FILE], timeout=1.5)) as box:
        yield box


@pytest.fixture
def play(tokenizer, toolbox, monkeypatch):
    """Runs one episode for each script, which is a list of turns. Yields them as they end."""

    def run(scripts, template="ours", thinking=None, max_new_tokens=400, box=toolbox):
        chat = ChatFormat(replace(tokenizer, own_chat_template=template_of(template, tokenizer)), thinking)
        wanted = [
            [token for turn in script for token in [*tokenizer.encode(turn), tokenizer.eos_id]] for script in scripts
        ]
        by_sequence, append = {}, Batch._append

        def scripted(batch, sequence, new):
            own = by_sequence.setdefault(sequence, wanted[len(by_sequence) % len(wanted)])
            append(batch, sequence, [[own[len(sequence.written)], 0.0]])

        monkeypatch.setattr(Batch, "_append", scripted)
        decoder = Decoder(MODEL, Sampling(max_new_tokens), chat.stop_ids, tokenizer.size)
        requests = [Request(Conversation(QUESTION, box.schemas[:1] if box else None), 0)] * len(scripts)
        for place, episode in LocalBackend(decoder, chat, 10**9, box, max_turns=3).episodes(requests):
            written = [token for token, own in zip(episode.tokens, episode.is_written, strict=True) if own]
            assert written == wanted[place][: len(written)]
            assert len(episode.tokens) <= max_new_tokens
            episode.chat = chat
            yield episode

    return run


@pytest.mark.parametrize("template", ["ours", "as minimind-3", "qwen2_5", "qwen3"])
def test_an_episode_is_what_its_template_would_write(play, toolbox, tokenizer, template):
    [episode] = play([[f"{call('calculator', expression='6 * 7')}\n{call('multiply', a=4)}", "It is 42."]], template)
    require_tool_template(episode.chat)
    assert [message["content"] for message in episode.messages] == ["", "42", "8", "It is 42."]
    assert (episode.tool_calls, episode.tool_errors, episode.is_cut) == (2, 0, False)
    whole = episode.chat.text(QUESTION + episode.messages, toolbox.schemas[:1])
    if template == "qwen3":  # it writes an empty thought into the last turn, where the model wrote none
        whole = whole.replace("<think>\n\n</think>\n\n", "")
    assert tokenizer.decode(episode.prompt + episode.tokens) + "\n" == whole
    assert answer([episode.messages], answer=[42]) == [1]


@pytest.mark.parametrize(
    ("turn", "error"),
    [
        ('<tool_call>{"name": "multiply", </tool_call>', "a tool call must be"),
        ('<tool_call>{"name": "multiply", "arguments": {"a": NaN}}</tool_call>', "a tool call must be"),
        ('<tool_call>{"name": "multiply", "arguments": {"a": 1}}', "a tool call must be"),
        (call("divide"), "there is no tool called divide"),
        (call("multiply", a=1, b=1, c=1), "unexpected keyword argument"),
        (call("calculate_math", expression="9**9**9"), "more than 1000 digits"),
        (call("misbehave", how="raise"), "no such city"),
        (call("misbehave", how="hang"), "misbehave timed out after 1.5 s"),
        (call("misbehave", how="crash"), "misbehave ended its process with status 9"),
        (call("misbehave", how="flood"), "more than 2048 characters"),
        (call("misbehave", how="long"), "the result is too long"),
    ],
)
def test_whatever_goes_wrong_goes_back_to_the_model(play, turn, error):
    [episode] = play([[turn, call("weather", title="北京"), "So."]])
    assert error in json.loads(episode.messages[1]["content"])["error"]
    assert episode.messages[3]["content"] == '{"city": "北京", "degrees": 3}'
    assert (episode.tool_calls, episode.tool_errors, episode.is_cut) == (2, 1, False)


def test_a_result_that_spells_a_special_token_stays_text(play, tokenizer):
    [episode] = play([[call("misbehave", how="special"), "So."]])
    given = [token for token, own in zip(episode.tokens, episode.is_written, strict=True) if not own]
    assert (tokenizer.decode(given).count("<|im_end|>"), given.count(tokenizer.eos_id)) == (2, 1)


def test_the_others_go_on_while_one_waits_for_its_tool(play, tmp_path):
    with closing(Toolbox(["calculator", FILE], timeout=100)) as patient:
        slow, long = (
            [call("misbehave", how=str(tmp_path / "sign")), "Late."],
            [call("multiply", a=1) + " a row" * 80, "Soon."],
        )
        episodes = play([slow, long], box=patient)
        assert next(episodes).messages[-1]["content"] == "Soon."
        (tmp_path / "sign").touch()
        assert [message["content"] for message in next(episodes).messages] == ["", "done", "Late."]


def test_the_limits_cut_an_episode_and_a_result_alone_earns_nothing(play, tokenizer):
    again = call("calculator", expression="4")
    for limit, turns in ((400, 3), (len(tokenizer.encode(again)) + 5, 1)):
        [episode] = play([[again] * 9], max_new_tokens=limit)
        assert (episode.is_cut, episode.turns, answer([episode.messages], answer=[4])) == (True, turns, [0])


def test_a_call_in_a_thought_is_not_run(play):
    [episode] = play([[f"<think>{call('multiply', a=1)}</think>No."]])
    assert (episode.tool_calls, episode.is_cut) == (0, False)


def test_thinking_opens_a_thought_which_is_no_answer_until_it_closes(play, tokenizer):
    scripts = [["x\n</think>\n\n7"], ["7"]]
    episodes = [one.messages for one in play(scripts, "as minimind-3", thinking=True, box=None)]
    assert (think(episodes), answer(episodes, answer=[7, 7])) == ([0, 1], [0, 1])
    qwen3 = replace(tokenizer, own_chat_template=published("qwen3"))
    assert [ChatFormat(qwen3, one).text(QUESTION, prompt=True).count("</think>") for one in (True, False)] == [0, 1]
    with pytest.raises(InputError, match="no switch for thoughts"):
        ChatFormat(tokenizer, thinking=True)


@pytest.mark.parametrize(
    ("template", "message"), [("smollm2", "writes tools"), ("qwen3_coder", "cannot read the calls")]
)
def test_a_template_whose_calls_we_cannot_parse_is_refused(tokenizer, template, message):
    with pytest.raises(InputError, match=message):
        require_tool_template(ChatFormat(replace(tokenizer, own_chat_template=published(template))))


def test_schemas_are_those_of_transformers(toolbox):
    utils = pytest.importorskip("transformers.utils")
    functions = runpy.run_path(FILE)
    assert [schema["function"]["name"] for schema in toolbox.schemas] == [
        "calculator",
        "multiply",
        "weather",
        "misbehave",
    ]
    for ours in json.loads(json.dumps([schema["function"] for schema in toolbox.schemas[1:]])):
        theirs = utils.get_json_schema(functions[ours["name"]])["function"]
        for argument in ours["parameters"]["properties"].values():
            argument.pop("default", None)
        assert ours == {key: value for key, value in theirs.items() if key != "return"}


@pytest.mark.parametrize(
    ("code", "name", "message"),
    [
        ("def f(a: int): pass", "", "has no docstring in f"),
        ("def f(a):\n 'Does it.'", ":f", "no type hint for the argument a of f"),
        ("from os import getcwd", "", "defines no public function"),
        ("", ":g", "has no function g"),
        ("1 / 0", "", "raised ZeroDivisionError.*line 1"),
        ("def calculator():\n 'Mine.'", "", "two tools that are called calculator"),
    ],
)
def test_a_file_that_gives_no_tool_is_refused(tmp_path, code, name, message):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(InputError, match=message):
        Toolbox(["calculator", f"{tmp_path}/mine.py{name}"])


def test_a_tokenizer_of_plain_text_spells_a_schema_cheaply(toolbox, monkeypatch):
    schema = runpy.run_path(str(ROOT / "examples/word_problems.py"))["CALCULATOR"]
    assert json.dumps(schema) == json.dumps(toolbox.schemas[0])
    texts = (ROOT / "README.md").read_text().splitlines()
    cheap = train_tokenizer(texts, 1024)
    monkeypatch.setattr("minimind_ds.data.tokenize.tokenizer_training.TOOL_WORDS", [])
    dear = train_tokenizer(texts, 1024)
    assert len(cheap.encode(json.dumps(schema))) < 0.45 * len(dear.encode(json.dumps(schema)))
    assert cheap.decode(cheap.encode(json.dumps(schema))) == json.dumps(schema)
