"""What a model's chat template can do, and so which of vLLM's parsers read its answers."""

import re
from contextlib import suppress
from typing import Any

from vllm.renderers.chat_utils import load_chat_template
from vllm.tool_parsers import ToolParser, ToolParserManager
from vllm.v1.engine.async_llm import AsyncLLM

from baton.errors import StartError
from baton.models.family import Family
from baton.stages.ar.config import ChatConfig

FORCED_ONLY = "baton_forced"
# vLLM's tool parsers, by a mark of their format. The first whose mark stands in the template is used.
TOOL_FORMATS = {
    "<|channel|>": "openai",
    "[TOOL_CALLS]": "mistral",
    "<function=": "qwen3_coder",
    "<arg_key>": "glm45",
    "<tool_call>": "hermes",
    "<|python_tag|>": "llama3_json",
}


@ToolParserManager.register_module(FORCED_ONLY)
class ForcedCalls(ToolParser):
    """A parser of no format, for any model: vLLM then holds a named or required call to the tools' JSON schemas."""


class Template:
    def __init__(self, engine: AsyncLLM, family: Family, config: ChatConfig) -> None:
        self.override = load_chat_template(config.chat_template)
        self.text = self.override or ("" if family.builds_chat_prompts else family.checkpoint.chat_template)
        tokenizer = engine.renderer.tokenizer
        formats = (parser for mark, parser in TOOL_FORMATS.items() if mark in self.text)
        known = "mistral" if "Mistral" in type(tokenizer).__name__ else next(formats, FORCED_ONLY)
        self.tool_parser = config.tool_call_parser or known
        if self.tool_parser not in ToolParserManager.list_registered():
            raise StartError(f"vLLM has no tool_call_parser called {self.tool_parser}")
        self.chooses_tools = self.tool_parser != FORCED_ONLY
        self.shows_tool_calls = self.mentions("tool_calls")
        self.may_reason = self.mentions("think|reason")
        self.defaults = self._thinking_default(tokenizer) | config.default_chat_template_kwargs

    def mentions(self, pattern: str) -> bool:
        """Whether the template matches `pattern`. True for a model with none, whose prompts come from code."""
        return not self.text or re.search(pattern, self.text) is not None

    def _thinking_default(self, tokenizer: Any) -> dict[str, Any]:
        """Turns `enable_thinking` off if that is the template's default: vLLM's parsers assume that it is on."""

        def render(**options: bool) -> str:
            messages = [{"role": "user", "content": "?"}]
            return tokenizer.apply_chat_template(
                messages, chat_template=self.text, tokenize=False, add_generation_prompt=True, **options
            )

        if "enable_thinking" in self.text:
            with suppress(Exception):  # a template may refuse this conversation in any way
                if render() == render(enable_thinking=False) != render(enable_thinking=True):
                    return {"enable_thinking": False}
        return {}
