"""A target with its drafter and tokenizer, as `jaxspec.load` returns them."""

import copy
import dataclasses
import os
from typing import Any, Self

import jax

from jaxspec.audio.encoder import AudioEncoder
from jaxspec.config import LOADING_OPTIONS, EngineConfig
from jaxspec.convert import export, new_weights, weights
from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.files.source import Source
from jaxspec.distributed.devices import Devices, check_not_donated, has_deleted_arrays, to_host
from jaxspec.drafters.base import Drafter
from jaxspec.drafters.none import NoDrafter
from jaxspec.errors import CheckpointError, OptionError
from jaxspec.inputs.chats import AudioPlaceholder
from jaxspec.inputs.text import Tokenizer
from jaxspec.loader import DraftInfo, Loader
from jaxspec.models.base import Target, check_target
from jaxspec.numerics.groups import static
from jaxspec.ops.kernels import Kernels, choose_kernels
from jaxspec.sampling_params import GenerationDefaults
from jaxspec.scheduler.depth import candidate_depths
from jaxspec.utils import compile_cache, validation
from jaxspec.utils.jax_settings import default_jax_settings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LoadedModels:
    """A pytree whose leaves are the weights of a target and its drafter. Several engines may share it.

    Attributes:
        target, drafter: NNX modules. The target's trained weights are `nnx.Param`s.
        tokenizer: The model's transformers tokenizer, or None if it has no tokenizer files.

    The other attributes serve jaxspec itself, and may change.
    """

    target: Target
    drafter: Drafter
    tokenizer: Tokenizer = static()
    draft_info: DraftInfo = static()
    audio_encoder: AudioEncoder | None = static()
    checkpoint: Checkpoint = static()
    loader: Loader = static()

    @property
    def defaults(self) -> GenerationDefaults:
        return self.checkpoint.generation_defaults

    @property
    def placeholder(self) -> AudioPlaceholder | None:
        return self.checkpoint.placeholder

    @property
    def draft(self) -> Any:
        return self.drafter if self.draft_info.is_users else self.draft_info.draft

    @property
    def kernels(self) -> Kernels:
        return self.loader.kernels

    @property
    def devices(self) -> Devices:
        return self.loader.devices

    def replace(self, *, target: Target | None = None, drafter: Drafter | None = None) -> Self:
        """Returns these models with a tuned version of their target, or with another drafter. It copies nothing."""
        changed = self
        if target is not None:
            if check_target(target).head.compute != self.target.head.compute:
                raise OptionError(
                    "This target was loaded with other kernels, dtype or tensor_parallel than the one that it would "
                    "replace. Load both alike, or pass it to Engine.update_weights, which converts it."
                )
            changed = dataclasses.replace(changed, target=target)
        if drafter is not None:
            if not isinstance(drafter, Drafter):
                raise OptionError(f"drafter must be a jaxspec.Drafter, not a {type(drafter).__name__}.")
            info = self.draft_info if type(drafter) is type(self.drafter) else DraftInfo(None, is_users=True)
            changed = dataclasses.replace(changed, drafter=drafter, draft_info=info)
        return changed

    @default_jax_settings()
    def with_weights(self, given: Any) -> Self:
        """Returns models of the same shapes and types, loaded from what `Engine.update_weights` takes."""
        loader, drafter = self.loader, self.drafter
        if isinstance(given, LoadedModels):
            given, drafter = given.target, self._copy_of_drafter(given.drafter)
        tuned = new_weights.as_checkpoint(given, self.checkpoint, loader.dtype, copies=not self.kernels.are_native)
        changes: dict[str, Any] = {"drafter": loader.refreshed(drafter, self.draft_info, tuned, self.checkpoint)}
        if has_deleted_arrays(changes["drafter"]):
            raise CheckpointError("The drafter's arrays have been donated. Pass all of the updated models.")
        changes["target"] = loader.target(tuned)
        if any(_array_types(module) != _array_types(getattr(self, name)) for name, module in changes.items()):
            raise CheckpointError(
                f"{tuned.name} does not give arrays of the shapes and types that the engine holds, which were cast "
                "after loading, or are in a quantised checkpoint's own format. Instead, load the unquantised model, "
                "and set dtype or quantize."
            )
        if self.audio_encoder and tuned.has_tower:
            changes["audio_encoder"] = loader.audio_encoder(tuned)
        return dataclasses.replace(self, **changes)

    def check_usable(self) -> None:
        """Raises unless an engine can run on these arrays."""
        check_not_donated(self)
        if any(jax.typeof(array).sharding.mesh.explicit_axes for array in jax.tree.leaves(self)):
            raise OptionError(
                "An engine cannot share weights that are on your own mesh. Build it from the checkpoint, and pass them "
                "to update_weights."
            )

    def _copy_of_drafter(self, drafter: Drafter) -> Drafter:
        if type(drafter) is not type(self.drafter) or _array_types(drafter) != _array_types(self.drafter):
            raise OptionError(
                "These models have another drafter than the engine, or other kernels. Pass models.target."
            )
        if has_deleted_arrays(drafter):
            return drafter

        def copy_like(old: Any, new: Any) -> jax.Array:
            return jax.device_put(to_host(new).copy(), getattr(old, "sharding", None))

        arrays = map(copy_like, jax.tree.leaves(self.drafter), jax.tree.leaves(drafter))
        return jax.tree.unflatten(jax.tree.structure(self.drafter), arrays)

    def __deepcopy__(self, memo: Any) -> Self:
        return dataclasses.replace(self, target=copy.deepcopy(self.target), drafter=copy.deepcopy(self.drafter))

    def __repr__(self) -> str:
        return f"LoadedModels({self.checkpoint.name!r}, drafter={type(self.drafter).__name__})"


def load(model: str | os.PathLike, draft: Any = "auto", **options: Any) -> LoadedModels:
    """Loads a target, its drafter and its tokenizer, for `forward`, `rollout` and `Engine`.

    `model`, `draft` and the keywords `dtype`, `quantize`, `tensor_parallel`, `kernels` and `revision` are `Engine`'s.
    To take gradients on a CPU, pass `kernels="xla"`. `max_context` is the longest context that the models must serve,
    which chooses between the two scalings of a model with LongRoPE.
    """
    validation.known_names(options, (*LOADING_OPTIONS, "max_context"))
    compile_cache.enable()
    return load_models(model, EngineConfig(draft, **options))


@default_jax_settings()
def save(models: LoadedModels, out: str | os.PathLike) -> None:
    """Writes the target and its tokenizer to a new folder, which `Engine` and transformers both load.

    The folder appears only once it is complete. Tensors that are not the target's, such as those of an MTP head or a
    vision encoder, are copied from the checkpoint that it was loaded from.
    """
    if not isinstance(models, LoadedModels):
        raise OptionError(
            f"save takes the result of jaxspec.load, not a {type(models).__name__}. For a tuned target, pass "
            "models.replace(target=tuned)."
        )
    export.save(models.target, models.checkpoint, out)


@default_jax_settings()
def load_models(model: str | os.PathLike, config: EngineConfig) -> LoadedModels:
    """The target's weights come last, so that no other fault waits for their download."""
    devices = Devices(config.tensor_parallel)
    kernels = choose_kernels(config.kernels, devices.local[0], devices.min_over_processes)
    checkpoint, quantize = open_model(Source(model, config.revision, "model")), config.quantize
    if quantize == "auto" and checkpoint.manifest:
        quantize = checkpoint.manifest.quantize or quantize
    loader = Loader(weights.parse_dtype(config.dtype), quantize, kernels, devices, devices.local[0].platform)
    checkpoint.generation_defaults  # noqa: B018 - Fail now if they or the tokenizer cannot be read.
    checkpoint.choose_context(config.max_context)
    checkpoint.check_context(config.max_context)
    loader.check_fit(checkpoint)
    drafter, draft_info = loader.drafter(None if config.depth == 0 else config.draft, checkpoint, config.depth)
    if candidate_depths(config.depth, drafter.max_depth) == (0,):
        drafter, draft_info = NoDrafter(), DraftInfo(None)
    checkpoint.placeholder  # noqa: B018 - It is read now, while the files are sure to be there.
    audio_encoder, target = loader.audio_encoder(checkpoint), loader.target(checkpoint)
    return LoadedModels(
        target, drafter, checkpoint.tokenizer, draft_info, audio_encoder, checkpoint.without_data(), loader
    )


def _array_types(module: Any) -> list[tuple[tuple[int, ...], Any]]:
    return [(array.shape, array.dtype) for array in jax.tree.leaves(module)]
