"""Hands vLLM prompts that a family has already built, in place of its own multimodal processing."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from vllm.inputs.engine import EngineInput, mm_input, tokens_input
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    PlaceholderRange,
)
from vllm.multimodal.processing import BaseDummyInputsBuilder, BaseMultiModalProcessor, BaseProcessingInfo

from baton.models.prompt import Item, Prompt
from baton.vllm_private import WithoutRawMedia, refuse_raw_media


def engine_input(prompt: Prompt) -> EngineInput:
    """Converts a prompt for vLLM. An item's kind is its modality, and its data's keyword in `embed_multimodal`."""
    if not prompt.items:
        return tokens_input(list(prompt.token_ids), cache_salt=prompt.salt or None)
    data, digests, ranges = defaultdict(list), defaultdict(list), defaultdict(list)
    for item in prompt.items:
        element = MultiModalFieldElem(data=torch.tensor(item.data), field=MultiModalBatchedField())
        data[item.kind].append(MultiModalKwargsItem({item.kind: element}))
        digests[item.kind].append(item.digest + prompt.salt)  # vLLM does not salt its cache of encoded items
        ranges[item.kind].append(_placeholder(item))
    items = MultiModalKwargsItems(dict(data))
    return mm_input(list(prompt.token_ids), items, dict(digests), dict(ranges), cache_salt=prompt.salt or None)


def _placeholder(item: Item) -> PlaceholderRange:
    is_embedded = torch.zeros(item.length, dtype=torch.bool)
    is_embedded[item.markers : item.length - item.markers] = True
    return PlaceholderRange(item.offset, item.length, is_embedded)


class ItemInfo(BaseProcessingInfo):
    """Tells vLLM how large a model's items get, from which it sizes its budgets and measures memory."""

    @abstractmethod
    def largest_items(self) -> Mapping[str, Item]:
        """The largest item of each kind."""

    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return dict.fromkeys(self.largest_items())

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Mapping[str, int]) -> Mapping[str, int]:
        return {kind: item.length for kind, item in self.largest_items().items()}


def takes_items(info: type[ItemInfo]) -> Any:
    """A class decorator for a vLLM model whose prompts come from `engine_input`."""
    return MULTIMODAL_REGISTRY.register_processor(_ItemProcessor, info=info, dummy_inputs=_NoRawInputs)


class _ItemProcessor(WithoutRawMedia, BaseMultiModalProcessor):
    requires_tokenizer = False

    def get_dummy_mm_inputs(self, mm_counts: Mapping[str, int], **kwargs: Any) -> EngineInput:
        largest = self.info.largest_items()
        items = [largest[kind] for kind, count in mm_counts.items() for _ in range(count)]
        return engine_input(sum((Prompt((0,) * item.length, (item,)) for item in items), Prompt()))


class _NoRawInputs(BaseDummyInputsBuilder):
    get_dummy_text = get_dummy_mm_data = refuse_raw_media
