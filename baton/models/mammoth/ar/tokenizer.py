"""The tokenizer in the form that vLLM wants, for turning chat tokens into text and for structured output."""

from tokenizers import normalizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from baton.models.checkpoint import Checkpoint
from baton.models.mammoth.tokenizer import PATTERN, TEXT_SPECIALS, read_ranks


def text_tokenizer(checkpoint: Checkpoint) -> PreTrainedTokenizerFast:
    """Builds a tokenizer of transformers without the generation tokens, which a chat never writes."""

    class Converter(TikTokenConverter):
        # tiktoken's own loader caches files by their path.
        load_tiktoken_bpe = staticmethod(lambda _: read_ranks(checkpoint))

    converted = Converter(pattern=PATTERN, extra_special_tokens=TEXT_SPECIALS).converted()
    converted.normalizer = normalizers.NFC()
    return PreTrainedTokenizerFast(
        tokenizer_object=converted, eos_token="<|im_end|>", clean_up_tokenization_spaces=False
    )
