"""What a proof may rest on: nullsight's own classes, and never what a class of the user's says of itself."""

from nullsight.core.edits import EditSpace


def built_in(thing: object) -> bool:
    """Whether its class is one of nullsight's own. A user's subclass inherits claims that it may not keep."""
    return type(thing).__module__.startswith("nullsight.")


def is_exactly(space: EditSpace, kinds: tuple[type, ...]) -> bool:
    """Whether the space, any that it narrows, and its box are of these very classes. A subclass may allow more."""
    parts = space, getattr(space, "inner", space), space.box
    return all(type(part) in kinds for part in parts if part is not None)
