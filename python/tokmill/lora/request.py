"""Names the adapter that answers a request."""

import os
from dataclasses import dataclass


@dataclass
class LoRARequest:
    """An adapter is read at its first use, and known by its id and path from then on. It needs `enable_lora=True`."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    """A folder that PEFT saved, or a name on the hub."""
    base_model_name: str | None = None
    load_inplace: bool = False
    """Read its files again."""

    def __post_init__(self) -> None:
        if self.lora_int_id < 1:
            raise ValueError(f"lora_int_id is {self.lora_int_id}; it must be at least 1")
        if not self.lora_path:
            raise ValueError("lora_path is empty; give a folder, or a name on the hub")

    def __hash__(self) -> int:
        return hash(self.lora_name)

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)
