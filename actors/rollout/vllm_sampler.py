"""Sampling with vLLM."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, partialmethod
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoConfig

from repairgym.actors.chunks import Adapter, Chunk, array_of, check_chunks
from repairgym.actors.models import config_json, empty_network
from repairgym.actors.rollout.batcher import Batcher, Generation
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.sampler import ModelSource, Prompt, Sampling
from repairgym.actors.rollout.vllm_adapter import AdapterSlot, lora_settings, with_merged_ranks
from repairgym.actors.rollout.vllm_memory import cache_bytes
from repairgym.common import InfrastructureError, InputError, cache_folder, write_whole
from repairgym.envs import Turn
from repairgym.rewards.loading.low_rank import read_factors, subtract_factors
from repairgym.rewards.loading.weight_files import read_weights

_DEFAULTS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TQDM_DISABLE": "1",  # It reaches only the processes that vLLM starts.
}
_DRAFT_MATCH = {"prompt_lookup_min": 3, "prompt_lookup_max": 5}
"""A draft is what followed an earlier occurrence of the last three to five tokens."""


class VllmSampler:
    """A `Sampler` that runs vLLM. The engine is built and used only in the batcher's thread."""

    def __init__(self, config: RolloutConfig, model: ModelSource) -> None:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        if config.gpus <= 1:  # The engine talks only to itself.
            os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if not config.has_vllm_build:
            device = "GPUs" if config.gpus else "CPUs"
            raise InputError(f"rollout.gpus is {config.gpus}, and vLLM for {device} is not installed")
        if model.has_weights:
            model = with_merged_ranks(model)
        keeps_apart = _keeps_adapters(config) and bool(model.lora or model.merged_ranks)
        reads_folder = model.has_weights and not keeps_apart and model.context_tokens is None
        settings, path, lora = _engine_settings(config, model), model.path, {}
        if not reads_folder:
            # It is sent only the language model, so the engine is built without any multimodal wrapper.
            self._skeleton = empty_network(model.path, context_tokens=model.context_tokens)
            path, lora = _config_folder(self._skeleton), lora_settings(self._skeleton, model) if keeps_apart else {}
            settings |= {"load_format": "dummy", **lora}
        elif hasattr(AutoConfig.from_pretrained(path), "vision_config"):
            settings["language_model_only"] = True
        if 0 < config.gpus < 1:
            gpu_bytes = torch.cuda.get_device_properties(0).total_memory
            settings["kv_cache_memory_bytes"] = cache_bytes(config, model, lora.get("max_lora_rank", 0), gpu_bytes)
        self._batcher = Batcher(partial(self._build_engine, path, settings), self._begin_request)
        self.takes_adapter = bool(lora)
        self._adapter = AdapterSlot(self._engine.llm_engine)
        # Level 2 drops the weights. Those under an adapter are sent only once a stage, and a folder's never.
        self._sleep_level = 1 if lora or model.has_weights else config.sleep_level
        self._has_dropped_weights = self._is_receiving = False
        self.version = 0
        if model.has_weights and not reads_folder:
            self._load_folder(model.path, getattr(torch, config.dtype))

    def _load_folder(self, model: str, dtype: torch.dtype) -> None:
        """Gives the engine a saved model's weights and, apart from them if it takes one, their adapters as one."""
        factors = read_factors(model) if self.takes_adapter else {}
        names = {name for name, _ in self._skeleton.named_parameters()}
        weights = subtract_factors(read_weights(self._skeleton, model, names.__contains__), factors)
        adapter = {name: (array_of(left), array_of(right)) for name, (left, right) in factors.items()}
        self.load_weights(0, ({name: array_of(weight.to(dtype))} for name, weight in weights), adapter)

    def _build_engine(self, path: str, settings: dict[str, Any]) -> Any:
        import vllm

        try:
            with _without_progress_bars():
                self._engine = vllm.LLM(path, **settings)
        except ValueError as error:
            if "memory" not in str(error):
                raise
            raise InputError(f"vLLM has no room; its gpu_memory_utilization is our gpu_memory_share. {error}") from None
        return self._engine.llm_engine

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Replies under way keep their tokens, and go on under whatever weights there are after the block."""
        self._batcher.pause()
        try:
            yield
        finally:
            self._batcher.resume()

    def load_weights(self, version: int, chunks: Iterable[Chunk] | None, adapter: Adapter) -> None:
        def update() -> None:
            self._wake()
            if chunks is not None:
                self._load_chunks(chunks, {} if self.takes_adapter else adapter)
            if self.takes_adapter:
                self._adapter.replace(adapter)
            if not self._engine.reset_prefix_cache():  # What is cached for prompts belongs to the old weights.
                raise RuntimeError("vLLM did not clear its prefix cache")
            self.version = version

        with self.paused():
            self._batcher.run(update)
        if self._is_receiving:
            self._is_receiving = False
            self._batcher.resume()

    def _load_chunks(self, chunks: Iterable[Chunk], to_merge: Adapter) -> None:
        self._engine.collective_rpc("begin_loading")
        for chunk in check_chunks(chunks, to_merge, self._skeleton):
            own = {name: to_merge[name] for name in chunk if name in to_merge}
            self._engine.collective_rpc("load_chunk", args=(chunk, own))
        self._engine.collective_rpc("finish_loading")
        self._has_dropped_weights = False

    def sleep(self) -> None:
        def sleep() -> None:
            if not self._engine.llm_engine.is_sleeping():
                self._has_dropped_weights = self._sleep_level == 2
                self._engine.sleep(level=self._sleep_level)

        self._batcher.run_when_idle(sleep)

    def transfer(self, method: str, *arguments: Any) -> None:
        """Runs one step of vLLM's own weight transfer, which the learner drives.

        Sampling is paused from the first step until `load_weights` names the new version.
        """

        def call() -> None:
            self._wake()
            self._engine.collective_rpc(method, args=arguments)
            if method == "finish_weight_update":
                self._engine.collective_rpc("repack_for_cpu")
                self._has_dropped_weights = False

        if not self._is_receiving:
            self._is_receiving = True
            self._batcher.pause()
        self._batcher.run(call)

    def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[tuple[Turn, ...]]:
        """Samples from the prompts. Calls from several threads share the engine's batches."""
        shared: dict[str, Any] = {"temperature": sampling.temperature, "top_p": sampling.top_p, "logprobs": 0}
        shared |= {"max_tokens": sampling.max_tokens, "stop_token_ids": list(sampling.stop_ids)}
        shared["ignore_eos"] = True  # Only the given ids end a reply, as in the other sampler.
        groups = [
            [Generation(prompt.token_ids, shared | {"seed": seed}) for seed in prompt.seeds] for prompt in prompts
        ]
        self._batcher.generate([generation for group in groups for generation in group])
        return [tuple(map(_sample, group)) for group in groups]

    def score(self, token_ids: tuple[int, ...]) -> tuple[float, ...]:
        generation = Generation(token_ids, {"max_tokens": 1, "prompt_logprobs": 0})
        self._batcher.generate([generation], ignores_pause=True)
        steps = generation.output.result().prompt_logprobs[1:]
        return tuple(step[token].logprob for token, step in zip(token_ids[1:], steps, strict=True))

    def _begin_request(self) -> tuple[int, dict[str, Any]]:
        if self._has_dropped_weights:
            raise InfrastructureError("vLLM was asked to sample after a sleep, before it had been sent new weights")
        self._wake()
        return self.version, {"lora_request": self._adapter.request}

    def _wake(self) -> None:
        if self._engine.llm_engine.is_sleeping():
            self._engine.wake_up()


def would_round_adapters(config: RolloutConfig, model: ModelSource) -> bool:
    """Whether this is a saved model with adapters that vLLM would have to merge into bfloat16 weights."""
    if not model.has_weights or not _keeps_adapters(config):
        return False
    model = with_merged_ranks(model)
    return bool(model.merged_ranks) and not lora_settings(empty_network(model.path), model)


def _keeps_adapters(config: RolloutConfig) -> bool:
    return config.dtype == "bfloat16" and not config.merge_adapter


def _config_folder(skeleton: Any) -> str:
    """A folder with the model's configuration. It is named by that, as vLLM's compile cache is keyed by the path."""
    text = config_json(skeleton, torch.float32)
    folder = cache_folder() / "vllm" / hashlib.sha256(text.encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / "config.json", [text])
    return str(folder)


def _engine_settings(config: RolloutConfig, model: ModelSource) -> dict[str, Any]:
    on_gpus = {"gpu_memory_utilization": config.gpu_memory_share, "max_num_seqs": max(config.max_samples, 64)}
    drafts = {"method": "ngram", "num_speculative_tokens": config.draft_tokens, **_DRAFT_MATCH}
    return {
        "dtype": config.dtype,
        "max_model_len": model.max_tokens,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # The model's own top-p or penalty would change the distribution.
        "logprobs_mode": "processed_logprobs",
        "enable_prefix_caching": True,
        "tensor_parallel_size": max(int(config.gpus), 1),
        "distributed_executor_backend": "mp" if config.gpus > 1 else "uni",
        "enforce_eager": not config.gpus,
        "worker_extension_cls": "repairgym.actors.rollout.vllm_extension.WeightLoader",
        "enable_sleep_mode": config.sleep and config.gpus > 0,
        "use_tqdm_on_load": False,
        **({"weight_transfer_config": {"backend": model.transfer}} if model.transfer else {}),
        **({"speculative_config": drafts} if config.draft_tokens else {}),
        **(on_gpus if config.gpus else {}),
    }


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """vLLM has no setting for the bars that it draws while it captures CUDA graphs and warms its kernels up."""
    plain = tqdm.__init__
    tqdm.__init__ = partialmethod(plain, disable=True)
    try:
        yield
    finally:
        tqdm.__init__ = plain


def _sample(generation: Generation) -> Turn:
    stop_reason = generation.output.result().outputs[0].finish_reason
    if stop_reason not in ("stop", "length"):
        raise InfrastructureError(f"vLLM ended a reply with {stop_reason!r}, so it is not the policy's answer")
    ids, logprobs = tuple(generation.token_ids), tuple(generation.logprobs)
    return Turn("", stop_reason, action_ids=ids, logprobs=logprobs, versions=tuple(generation.versions))
