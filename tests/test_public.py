"""What programs are written against. A line of public.txt may gain an optional keyword, no more."""

import inspect

import trainlib as tl
from tests.support import ROOT


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature(bare))
    return text.replace(repr(tl.train_step), "train_step")


def signatures():
    for name in sorted(tl.__all__):
        thing = getattr(tl, name)
        if name == "Config":  # docs/config.md pins its keys.
            continue
        yield name + (signature(thing) if not name.endswith("Error") else "")
        for title, member in vars(thing).items() if isinstance(thing, type) else ():
            if not title.startswith("_") and (callable(member) or isinstance(member, property)):
                yield f"{name}.{title}" + (signature(member) if callable(member) else "")


def test_the_public_signatures_are_those_on_record():
    assert list(signatures()) == (ROOT / "tests/public.txt").read_text().splitlines()
