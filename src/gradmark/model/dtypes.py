"""The dtypes that a case can have, under the names people use for them."""

from gradmark.model.errors import unknown

EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
DTYPES = tuple(EPSILON)

_ALIASES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
    "double": "float64",
    "fp64": "float64",
}


def dtype_name(dtype: object) -> str:
    """The plain name of a torch dtype, or of a spelling such as "fp32" or "torch.float32"."""
    name = str(dtype).strip().casefold().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in DTYPES:
        raise ValueError(unknown("dtype", str(dtype), DTYPES))
    return name
