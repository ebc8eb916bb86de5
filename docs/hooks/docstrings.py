"""Shows mkdocstrings what it cannot read from the source: each config's constructor."""

import dataclasses
import inspect
import pkgutil
import re
import types
import typing

import griffe

DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
BUILT_BY_FNN = {"Apply", "Graph", "Module", "Report", "Result", "Table"}


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:  # Markdown would read ">>>" as a quotation
            obj.docstring.value = DOCTEST.sub("```pycon\n\\g<0>\n```", obj.docstring.value)

    def on_class(self, *, cls, **_):
        real = pkgutil.resolve_name(cls.path)
        if cls.name in BUILT_BY_FNN and "__init__" in cls.members:
            cls.del_member("__init__")
        if not dataclasses.is_dataclass(real) or cls.name in BUILT_BY_FNN:
            return
        signature = inspect.signature(real)
        if vars(real).get("__signature__"):  # or its source has the constructor
            hints = typing.get_type_hints(real)
            parameters = [_parameter(p, hints[p.name]) for p in signature.parameters.values()]
            parameters = griffe.Parameters(griffe.Parameter("self"), *parameters)
            cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))
        # The constructor shows the fields, and only fnn calls `parts`.
        for name in cls.members.keys() & {*signature.parameters, "parts"}:
            if not cls.members[name].docstring:
                cls.del_member(name)


def _parameter(field, hint):
    return griffe.Parameter(
        field.name,
        annotation=_spelling(hint),
        kind=griffe.ParameterKind[field.kind.name.lower()],
        default=None if field.default is field.empty else repr(field.default),
    )


def _spelling(hint):
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return " | ".join(map(_spelling, typing.get_args(hint)))
    text = "None" if hint is types.NoneType else inspect.formatannotation(hint)
    return re.sub(r"(\w+\.)+(?=\w)", "", text)
