"""A lower-casing word tokenizer. It is plain `tokenizers` data, so it loads without this package."""

from collections.abc import Iterable

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast


def train_word_tokenizer(
    texts: Iterable[str], vocab_size: int = 30_000, *, min_frequency: int = 1, mark_boundaries: bool = False
) -> PreTrainedTokenizerFast:
    """Keep the most frequent words and punctuation marks of `texts`. Padding has id 0, and unknown words id 1.

    `mark_boundaries` wraps each text in `<s>` and `</s>`, as a language model needs.
    """
    special = {"pad_token": "<pad>", "unk_token": "<unk>"}
    if mark_boundaries:
        special |= {"bos_token": "<s>", "eos_token": "</s>"}
    if vocab_size <= len(special):
        raise ValueError(f"vocab_size={vocab_size} leaves no room beside the {len(special)} special tokens. Raise it.")
    tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.BertNormalizer(strip_accents=False)])
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.WordLevelTrainer(
        vocab_size=vocab_size, min_frequency=min_frequency, special_tokens=list(special.values()), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    if mark_boundaries:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>", pair="<s> $A </s> <s> $B </s>", special_tokens=[("<s>", 2), ("</s>", 3)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_input_names=["input_ids", "attention_mask"],
        split_special_tokens=True,  # a text that says "<pad>" is text
        **special,
    )


def extend_vocabulary(tokenizer: PreTrainedTokenizerFast, words: Iterable[str]) -> None:
    """Give the words that the tokenizer lacks the next ids."""
    vocabulary = tokenizer.get_vocab()
    for word in words:
        vocabulary.setdefault(word, len(vocabulary))
    tokenizer.backend_tokenizer.model = models.WordLevel(vocabulary, unk_token="<unk>")
