"""Text and conversations in files, as samples of tokens. See docs/language.md."""

from trainlib.readers.text.chat_template import Template as Template
from trainlib.readers.text.corpus import Corpus as Corpus
from trainlib.readers.text.corpus import corpus_of as corpus_of
from trainlib.readers.text.corpus import read_corpus as read_corpus
from trainlib.readers.text.dataset import PADDING as PADDING
from trainlib.readers.text.dataset import Blocks as Blocks
from trainlib.readers.text.dataset import Sample as Sample
from trainlib.readers.text.dataset import tokenize_splits as tokenize_splits
from trainlib.readers.text.tokenizer import from_pretrained as from_pretrained
from trainlib.readers.text.tokenizer import load_tokenizer as load_tokenizer
