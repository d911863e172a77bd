"""The switch for thoughts, which our own chat template gets when a model is taught to think.

As in Qwen3's and minimind-3's templates, every reply then begins with a thought. A prompt ends either with an open one
or with an empty one, after which the model has only ever answered directly.
"""

from __future__ import annotations

from collections.abc import Iterable

from minimind_ds.data.read.documents import Conversation, Document

_THOUGHT_IF_ANY = r"""
        {%- if message.reasoning_content -%}{{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' -}}{%- endif -%}
        {{- message.content or '' -}}"""  # noqa: E501
_THOUGHT_ALWAYS = r"""
        {%- set content = message.content or '' -%}
        {%- set thought = message.reasoning_content or '' -%}
        {%- if not thought and '</think>' in content -%}
            {%- set thought = content.split('</think>')[0].split('<think>')[-1].strip('\n') -%}
            {%- set content = content.split('</think>')[1:] | join('</think>') -%}
            {%- set content = content.lstrip('\n') -%}
        {%- endif -%}
        {{- '<think>\n' + thought + '\n</think>\n\n' + content -}}"""
_PROMPT_ENDING = r"""
{%- if add_generation_prompt -%}
    {%- set thinks = enable_thinking if enable_thinking is defined else DEFAULT -%}
    {%- set thinks = open_thinking if open_thinking is defined else thinks -%}
    {{- '<think>\n' if thinks else '<think>\n\n</think>\n\n' -}}
{%- endif -%}
"""


def with_thinking_switch(chatml: str, thinks_by_default: bool) -> str:
    """Add the switch to the text of chatml.jinja."""
    ending = _PROMPT_ENDING.replace("DEFAULT", str(thinks_by_default).lower())
    return chatml.replace(_THOUGHT_IF_ANY, _THOUGHT_ALWAYS).rstrip() + ending


def kinds_of_reply(documents: Iterable[Document]) -> set[bool]:
    """Whether replies have thoughts: both values, one, or none if the documents are not conversations."""
    kinds: set[bool] = set()
    for document in documents:
        if not isinstance(document, Conversation) or len(kinds) == 2:
            break
        for reply in (document.messages[place] for place in document.replies):
            before, closer, _ = reply["content"].partition("</think>")
            kinds.add(bool(reply.get("reasoning_content") or (closer and before.replace("<think>", "").strip())))
    return kinds
