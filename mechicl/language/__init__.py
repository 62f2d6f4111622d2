"""Pretrained causal language models, and the words and sentences to test them on."""

from mechicl.language.model import PREFIX, LanguageModel
from mechicl.language.scoring import Answer, Question, Script, answer
from mechicl.language.words import Corruption, WordBatch, WordList, Words
