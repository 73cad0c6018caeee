"""A lower-casing word tokenizer. It is plain `tokenizers` data, so it loads without this package."""

from collections.abc import Iterable
from itertools import islice
from statistics import fmean

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..utils.messages import InputError, warn

_TYPOGRAPHIC = {"[‘’]": "'", "[“”]": '"', "[–—]": "-"}  # as phones and word processors replace them
# Scripts that put no space between words, and emoji: a character with its marks. BERT's normalizer cuts Chinese.
_UNSPACED_CHARACTER = (
    r"[เ-ไເ-ໄ]?[ก-ฮກ-ຮ]\p{M}*[ะาำະາຳ]?|"  # a Thai or Lao consonant, with the vowels written beside it
    r"\p{Regional_Indicator}{2}|"
    r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Hiragana}\p{Katakana}ー\p{Extended_Pictographic}\p{Emoji_Modifier}]\p{M}*"
)


def train_word_tokenizer(
    texts: Iterable[str], vocab_size: int = 30_000, *, min_frequency: int = 1, mark_boundaries: bool = False
) -> PreTrainedTokenizerFast:
    """Train a lower-casing tokenizer whose vocabulary is the most frequent words and punctuation marks of `texts`.

    Args:
        texts: The training texts.
        vocab_size: The maximum size of the vocabulary, special tokens included.
        min_frequency: How often a word must occur to be kept.
        mark_boundaries: Wrap each text in `<s>` and `</s>`, as a language model needs.

    Returns:
        A fast tokenizer in which padding has the id 0, and unknown words the id 1.

    Example:
        ```python
        tokenizer = train_word_tokenizer(["A good film.", "A dull film."])
        tokenizer.tokenize("A good book.")  # ['a', 'good', '<unk>', '.']
        ```
    """
    special_tokens = {"pad_token": "<pad>", "unk_token": "<unk>"}
    if mark_boundaries:
        special_tokens |= {"bos_token": "<s>", "eos_token": "</s>"}
    if vocab_size <= len(special_tokens):
        raise InputError(
            f"vocab_size={vocab_size} leaves no room beside the {len(special_tokens)} special tokens. Raise it."
        )
    tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
    plain_punctuation = [normalizers.Replace(Regex(marks), plain) for marks, plain in _TYPOGRAPHIC.items()]
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFC(), *plain_punctuation, normalizers.BertNormalizer(strip_accents=False)]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(Regex(_UNSPACED_CHARACTER), "isolated")]
    )
    trainer = trainers.WordLevelTrainer(
        vocab_size=vocab_size,
        min_frequency=min_frequency,
        special_tokens=list(special_tokens.values()),
        show_progress=False,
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
        **special_tokens,
    )


def extend_vocabulary(tokenizer: PreTrainedTokenizerFast, words: Iterable[str]) -> None:
    """Add the words that the tokenizer lacks to the end of its vocabulary, in place."""
    vocabulary = tokenizer.get_vocab()
    for word in words:
        vocabulary.setdefault(word, len(vocabulary))
    tokenizer.backend_tokenizer.model = models.WordLevel(vocabulary, unk_token="<unk>")


def warn_of_unknown_tokens(tokenizer: PreTrainedTokenizerBase, texts: Iterable[str], where: str) -> None:
    """Warn if over half the tokens of the first thousand texts are unknown. `where` names the texts."""
    sample = list(islice(texts, 1000))
    if not sample:
        return
    rows = tokenizer(sample, add_special_tokens=False, truncation=True)["input_ids"]
    shares = [row.count(tokenizer.unk_token_id) / len(row) for row in rows if row]
    if shares and fmean(shares) > 0.5:  # by text, since a whole text without spaces may be one unknown token
        warn(
            f"{fmean(shares):.0%} of the tokens in {where} are unknown to the tokenizer, so the model reads "
            "little of them. Check the text column and the encoding, train on more rows, or start from a model of "
            "that language."
        )
