"""Both diffusers and vLLM-Omni list their backends in an enum, with no way to add one."""

from typing import Any


def add_member(enum: Any, name: str, value: str) -> Any:
    if name not in enum._member_map_:
        member = str.__new__(enum, value) if issubclass(enum, str) else object.__new__(enum)
        member._name_, member._value_, member.__objclass__ = name, value, enum
        member._sort_order_ = len(enum._member_names_)
        type.__setattr__(enum, name, member)
        enum._member_map_[name] = enum._value2member_map_[value] = member
        enum._member_names_.append(name)
    return enum._member_map_[name]
