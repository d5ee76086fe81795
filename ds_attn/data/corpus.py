"""English that every Python installation has: the language reference behind `help()`."""

from collections.abc import Iterator

_PARAGRAPHS_PER_DOCUMENT = 2


def builtin_texts() -> Iterator[str]:
    from pydoc_data.topics import topics

    # Topics quote each other, and a repeated paragraph would leak into the held-out documents.
    seen: set[str] = set()
    for _, topic in sorted(topics.items()):
        paragraphs = [" ".join(paragraph.split()) for paragraph in topic.split("\n\n")]
        fresh = [text for text in dict.fromkeys(paragraphs) if text not in seen and _is_prose(text)]
        seen.update(fresh)
        for start in range(0, len(fresh), _PARAGRAPHS_PER_DOCUMENT):
            yield "\n".join(fresh[start : start + _PARAGRAPHS_PER_DOCUMENT])


def _is_prose(paragraph: str) -> bool:
    """Leaves out tables, grammar rules and underlined headings."""
    letters = sum(character.isalpha() or character == " " for character in paragraph)
    return letters > 0.85 * len(paragraph)
