"""Tasks that need no data: the model makes up a user's question, and then answers it."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tandem.core.errors import RequestError
from tandem.text.chat.messages import Message
from tandem.text.renderer import Renderer
from tandem.training.teacher import Task, is_held_out

# Left alone, a model asks much the same kind of question every time.
_OPENINGS = (
    "What is", "What are the", "What happens when", "What should I", "Why do", "Why is", "Who was",
    "How do I", "How does", "How can", "How many", "Which", "Where", "When did", "Is it", "Can you",
    "Could you help me", "Please", "Explain how", "Explain the difference between", "Describe",
    "Tell me about", "Give me", "List", "Suggest", "Compare", "Summarize", "Rewrite this", "Solve",
    "Write a short story about", "Write a poem about", "Write an email to", "Write a function that",
    "Write a Python", "Create a", "I need", "I am planning", "I'm having trouble", "My", "Hi!",
)  # fmt: skip
_QUESTION_TOKENS = 32
_PLACEHOLDER = "\ue000"  # a private character that stands for the question in a rendered chat


def synthetic_tasks(renderer: Renderer, vocab_size: int, length: int, seed: int) -> Iterator[Task]:
    """Yields tasks forever."""
    for index, task in enumerate(_tasks(renderer, vocab_size, length, random.Random(seed))):
        yield replace(task, held_out=is_held_out(index))


def _tasks(renderer: Renderer, vocab_size: int, length: int, rng: random.Random) -> Iterator[Task]:
    """A model with no chat template continues text, and one with no tokenizer an id."""
    tokenizer = renderer.tokenizer
    if tokenizer is None:
        return (Task([rng.randrange(vocab_size)], length) for _ in itertools.count())
    openings = (rng.choice(_OPENINGS) for _ in itertools.count())
    try:
        chat = renderer.render_chat([Message(role="user", content=(_PLACEHOLDER,))])
    except RequestError:
        return (Task(tokenizer.encode(opening, True), length, 0.9) for opening in openings)
    before, _, after = chat.partition(_PLACEHOLDER)

    def answer(opening: str, ids: list[int]) -> Task:
        question = opening + tokenizer.decode([i for i in ids if i not in tokenizer.special_ids])
        whole_sentences = question[: max(map(question.rfind, ".?!")) + 1]
        if len(whole_sentences) > len(opening):
            question = whole_sentences
        return Task(tokenizer.encode(before + question + after, False), length // 2)

    return (
        Task(
            tokenizer.encode(before + opening, False),
            _QUESTION_TOKENS,
            temperature=0.9,
            follow_up=partial(answer, opening),
        )
        for opening in openings
    )
