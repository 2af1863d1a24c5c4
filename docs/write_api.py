"""Writes `api.md` from the signatures and docstrings: `python docs/write_api.py`.

The page is plain Markdown, so that it reads in the repository as it does on the site.
"""

import inspect
import re
from enum import Enum
from functools import cached_property
from pathlib import Path
from textwrap import dedent

import marlspec
from marlspec.data.values import MISSING

PAGE = Path(__file__).with_name("api.md")
SECTIONS = {
    "Specs": """TensorSpec UnboundedContinuousTensorSpec UnboundedDiscreteTensorSpec
        BoundedTensorSpec DiscreteTensorSpec OneHotDiscreteTensorSpec MultiDiscreteTensorSpec
        MultiOneHotDiscreteTensorSpec BinaryDiscreteTensorSpec NonTensorSpec CompositeSpec
        LazyStackedTensorSpec LazyStackedCompositeSpec SpecError Violation""",
    "Data": "Ragged",
    "Consolidation": "consolidate_spec consolidate_data check_no_exclusive_keys contains_lazy_spec",
    "Environments": "EnvBase check_env_specs SerialEnv ParallelEnv RayEnv",
    "Adapters": """from_pettingzoo Slots from_gymnasium from_vmas spec_from_space space_from_spec
        to_pettingzoo to_torchrl from_torchrl""",
    "Transforms": """TransformedEnv Transform Compose AgentIndex Apply Consolidate FrameStack
        InitTracker Normalize PadSequences RescaleActions RewardSum ScaleRewards StepCounter
        TensorDictPrimer""",
    "Views and policy heads": "ByKind Padded Flat num_params distribution",
    "Training": "TeamPolicy gae n_step chunks episode_returns OwnTurns own_turns deploy",
    "Files": "save load from_json diff record_video",
}
HOOKS = {"_reset", "_step", "_set_seed", "_inv_call", "__call__"}
INTRODUCTION = """<!-- write_api.py writes this page from the docstrings. -->
# API reference

Every name here imports from `marlspec`. Other names, and the modules, are private. A member is
listed once, under the first class that has it.

[The data](data.md) explains *group*, *lazy*, *kind*, *life*, *move* and *outcome*. A *leaf* is an
entry that holds no others, and the *members* of a stack are the specs or agents in it. A *dynamic*
dim has size -1 in a spec, and any size in the data. A *head* is what `distribution` returns.
"""


def shown(parameter):
    """A parameter without its annotation, and with a default that a reader could type."""
    default = parameter.default.value if isinstance(parameter.default, Enum) else parameter.default
    return parameter.replace(annotation=parameter.empty, default=default)


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([shown(p) for p in parameters if p.name != "self"])
    # An argument that may be left out, and has no default, is in brackets, as in Python's manual.
    return name + re.sub(rf", (\w+)={MISSING!r}", r"[, \1]", str(bare))


def markdown(docstring):
    """A docstring's sections as lists, and its examples as code."""
    blocks = []
    for block in inspect.cleandoc(docstring).split("\n\n"):
        heading, _, body = block.partition("\n")
        if block.startswith(">>> "):
            blocks.append(f"```pycon\n{block}\n```")
        elif heading in ("Args:", "Attributes:", "Raises:"):
            items = re.sub(r"^(\S+): ", r"- `\1`: ", dedent(body), flags=re.MULTILINE)
            blocks.append(f"*{heading}*\n\n{items}")
        elif heading == "Returns:":
            blocks.append(f"*{heading}* {dedent(body)}")
        else:
            blocks.append(block)
    return "\n\n".join(blocks)


def members(cls, listed):
    """The text of each documented member that no class before it had."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("marlspec.")]
    for base in ours:
        for name, value in vars(base).items():
            is_hook = name in HOOKS and base.__name__ in marlspec.__all__
            is_attribute = isinstance(value, property | cached_property)
            if name.startswith("_") and not is_hook:
                continue
            is_documented = (is_attribute or inspect.isfunction(value)) and value.__doc__
            if is_documented and (name, value.__doc__) not in listed:
                listed.add((name, value.__doc__))
                head = name if is_attribute else signature(name, value)
                yield f"**`{head}`** {markdown(value.__doc__)}"


def page():
    parts, listed = [INTRODUCTION.rstrip()], set()
    for title, names in SECTIONS.items():
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names.split())
        parts.append(f"- **{title}:** {links}")
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names.split():
            value = getattr(marlspec, name)
            parts += [f"### {name}", f"`{signature(name, value)}`"]
            bases = [base.__name__ for base in getattr(value, "__mro__", ())[1:]]
            if base := next((base for base in bases if base in marlspec.__all__), None):
                parts[-1] += f", a subclass of [`{base}`](#{base.lower()})"
            parts.append(markdown(value.__doc__))
            if inspect.isclass(value):
                parts += members(value, listed)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
