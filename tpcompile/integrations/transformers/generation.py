"""Has Hugging Face's `generate()` compile the prompt's pass and, on a GPU, replay its steps as CUDA graphs.

Left alone it would run the prompt uncompiled, which gathers every weight, and compile steps with plain
Inductor.
"""

import contextlib
import contextvars
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from tpcompile.compat.cuda_graphs import allowing_recompiles, is_compiled
from tpcompile.compat.tracing import backend_arguments
from tpcompile.model.distribute import uses_fsdp
from tpcompile.model.recompiling import compiling_layers
from tpcompile.runtime.peer.build import find_compiler

Run = Callable[..., Any]

MOST_NEW_TOKENS = 8192  # beyond this, a cache for them all may not fit where one that grows would
RECOMPILES = 32  # prompts and steps share one `forward`, and each meets several batches and lengths
_CAPTURING_MODES = ("reduce-overhead", "max-autotune")
_OURS = "_tpcompile_compiled_for_generate"

# True in a step of `generate()` that should be captured as a CUDA graph. The backend guards on it.
is_decoding = contextvars.ContextVar("is_decoding", default=False)

# For each model's last request: its batch size and modes, its length and its cache. A CUDA graph holds the
# cache's addresses, so the next request reuses it if it can.
_caches: weakref.WeakKeyDictionary[nn.Module, tuple[Any, int, Any]] = weakref.WeakKeyDictionary()


def generation_methods(base: Any) -> dict[str, Run]:
    methods = {"get_compiled_call": _capturing_steps(base.get_compiled_call)}
    if hasattr(base, "_prepare_cache_for_generation"):
        methods["generate"] = _compiling(base.generate)
        methods["_prepare_cache_for_generation"] = _preferring_static(base._prepare_cache_for_generation)
    return methods


def _compiler(module: nn.Module, arguments: dict[str, Any]) -> Callable[[Run], Run]:
    if not arguments and next(module.parameters()).is_cpu and find_compiler() is None:
        arguments = {"options": {"codegen": "eager"}}
    return functools.partial(torch.compile, backend="tpcompile", **arguments)


def _compiled(module: nn.Module, **arguments: Any) -> Run:
    """`module.forward` under this backend."""
    original = getattr(module.forward, _OURS, module.forward)
    forward = _compiler(module, arguments)(original)
    setattr(forward, _OURS, original)
    return forward


@contextlib.contextmanager
def _with_forward(module: nn.Module, forward: Run) -> Iterator[None]:
    attributes, before = vars(module), vars(module).get("forward")
    attributes["forward"] = forward
    try:
        yield
    finally:
        attributes.pop("forward", None)
        if before is not None:
            attributes["forward"] = before


def _compiling(inner: Run) -> Run:
    @functools.wraps(inner)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        configs = kwargs.get("generation_config", next(iter(args[1:]), None)), self.generation_config
        choices = [kwargs.get("disable_compile"), *(getattr(x, "disable_compile", None) for x in configs)]
        is_disabled = next((choice for choice in choices if choice is not None), False)
        with contextlib.ExitStack() as stack:
            stack.enter_context(allowing_recompiles(RECOMPILES))
            if not is_disabled and not any(map(is_compiled, self.modules())):
                stack.enter_context(_with_forward(self, _compiled(self)))
            if not is_disabled and is_compiled(self):  # encoders and vision towers run outside its forward
                stack.enter_context(compiling_layers(_compiler(self, backend_arguments(self))))
            return inner(self, *args, **kwargs)

    return generate


def _can_capture(model: nn.Module) -> bool:
    """FSDP moves the weights at each step, and blocks that were compiled apart would overwrite each other."""
    in_blocks = not is_compiled(model) and any(map(is_compiled, model.modules()))
    return not in_blocks and not uses_fsdp(model)


def _capturing_steps(inner: Run) -> Run:
    @functools.wraps(inner)
    def get_compiled_call(self: Any, compile_config: Any = None) -> Run:
        if compile_config is not None and compile_config.backend not in ("inductor", "tpcompile"):
            return inner(self, compile_config)
        if not _can_capture(self):
            return self
        arguments = {} if compile_config is None else compile_config.to_dict()
        arguments.pop("backend", None)
        is_users = is_compiled(self) and not hasattr(self.forward, _OURS)
        forward = self.forward if is_users else _compiled(self, **arguments)

        def step(*args: Any, **kwargs: Any) -> Any:
            # `generate()` keeps these two from step to step, and the next replay would overwrite them.
            keeps_outputs = kwargs.get("output_hidden_states") or kwargs.get("output_attentions")
            wants_capture = compile_config is None or compile_config.mode in _CAPTURING_MODES
            token = is_decoding.set(wants_capture and not keeps_outputs)
            try:
                with _with_forward(self, forward):
                    return self(*args, **kwargs)
            finally:
                is_decoding.reset(token)

        return step

    return get_compiled_call


def _preferring_static(inner: Run) -> Run:
    """Only steps over a static cache can be captured. So one is used wherever the caller cannot notice."""

    @functools.wraps(inner)
    def prepare(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(inner).bind(self, *args, **kwargs)
        config, model_kwargs, mode, batch, length = list(call.arguments.values())[1:6]
        if not _suits_a_static_cache(self, config, model_kwargs, mode):
            return inner(self, *args, **kwargs)
        config.cache_implementation = "static"
        step = min(1024, max(256, 1 << (length - 1).bit_length()))  # few lengths, and so few compiles
        length = max(-(-length // step) * step, getattr(config, "max_cache_len", None) or 0)
        before = dict(model_kwargs)
        result = inner(self, config, model_kwargs, mode, batch, length)
        for name in (name for name, value in model_kwargs.items() if value is not before.get(name)):
            model_kwargs[name] = _last_cache_or(
                model_kwargs[name], self, batch * (config.num_return_sequences or 1), length
            )
        return result

    return prepare


def _suits_a_static_cache(model: Any, config: Any, model_kwargs: dict[str, Any], mode: Any) -> bool:
    is_free = config.cache_implementation in (None, "static") and not config.return_dict_in_generate
    has_cache = any(hasattr(value, "is_compileable") for value in model_kwargs.values())
    is_simple = mode.value in ("greedy_search", "sample") and not config.is_assistant and config.use_cache
    is_able = getattr(model, "_can_compile_fullgraph", False) and not model.config.is_encoder_decoder
    fits = (config.max_new_tokens or config.max_length) <= MOST_NEW_TOKENS
    will_capture = model.device.type == "cuda" and not config.disable_compile and _can_capture(model)
    return is_free and not has_cache and is_simple and is_able and fits and will_capture


def _last_cache_or(new: Any, model: Any, batch: int, length: int) -> Any:
    """The last request's cache if it fits, and else `new`, which has allocated nothing yet."""
    # Tensors that were made under inference mode cannot be written outside it.
    key = batch, model.dtype, torch.is_autocast_enabled("cuda"), torch.is_inference_mode_enabled()
    last = _caches.get(model)
    if last and last[0] == key and last[1] >= length:
        last[2].reset()
        return last[2]
    _caches[model] = key, length, new
    return new
