"""Describes each key in the experiment's JSON Schema, from the "Attributes" section of its model's docstring.

pydantic's `use_attribute_docstrings` would parse every model's source on import, which slows each command's start.
"""

import re
from inspect import cleandoc

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import ModelSchema

_HEADING = "\n\nAttributes:\n"
_ENTRY = re.compile(r"^    (\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)


class WithDescriptions(GenerateJsonSchema):
    """A schema generator that gives a key the description from its model, or from the nearest base class with one."""

    def model_schema(self, schema: ModelSchema) -> JsonSchemaValue:
        """Returns a model's schema, with the "Attributes" moved from its own description to those of its keys."""
        result = super().model_schema(schema)
        result["description"] = result.get("description", "").partition(_HEADING)[0]
        for model in schema["cls"].__mro__:
            for key, text in _ENTRY.findall(cleandoc(model.__doc__ or "").partition(_HEADING)[2]):
                if key in result["properties"]:
                    result["properties"][key].setdefault("description", " ".join(text.split()))
        return result
