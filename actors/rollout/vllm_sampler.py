"""Sampling with vLLM."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from repairgym.actors.chunks import Chunk
from repairgym.actors.experience import Sample
from repairgym.actors.rollout.batcher import Batcher
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.manifest import Manifest
from repairgym.actors.rollout.sampler import ModelSource, Prompt, Sampling
from repairgym.tasks.errors import InputError

_DEFAULTS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


class VllmSampler:
    def __init__(self, config: RolloutConfig, model: ModelSource) -> None:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        if config.gpus <= 1:  # The engine talks only to itself.
            os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if not config.has_vllm_build:
            raise InputError(
                f"rollout.gpus is {config.gpus}, and vLLM for {'GPUs' if config.gpus else 'CPUs'} is not installed"
            )
        import vllm

        on_gpus = {"gpu_memory_utilization": config.gpu_memory_share, "weight_transfer_config": {"backend": "nccl"}}
        self._engine = vllm.LLM(
            model.path,
            load_format="auto" if model.has_weights else "dummy",
            dtype=config.dtype,
            max_model_len=model.max_tokens,
            skip_tokenizer_init=True,
            generation_config="vllm",  # The model's own top-p or penalty would change the distribution.
            logprobs_mode="processed_logprobs",
            enable_prefix_caching=True,
            tensor_parallel_size=max(int(config.gpus), 1),
            distributed_executor_backend="mp" if config.gpus > 1 else "uni",
            enforce_eager=not config.gpus,
            worker_extension_cls="repairgym.actors.rollout.vllm_extension.WeightLoader",
            enable_sleep_mode=config.sleep and config.gpus > 0,
            use_tqdm_on_load=False,
            **(on_gpus if config.gpus else {}),
        )
        self._manifest, self._batcher = Manifest(model.path), Batcher(self._engine.llm_engine)
        self.version = 0

    def load_weights(self, version: int, chunks: Iterable[Chunk]) -> None:
        def load() -> None:
            self._wake()
            self._engine.collective_rpc("begin_loading")
            for chunk in self._manifest.check(chunks):
                self._engine.collective_rpc("load_chunk", args=(chunk,))
            self._engine.collective_rpc("finish_loading")
            self.adopt(version)

        self._batcher.alone(load)

    def sleep(self) -> None:
        self._batcher.alone(lambda: self._engine.llm_engine.is_sleeping() or self._engine.sleep(level=1))

    def transfer(self, method: str, *arguments: Any) -> None:
        """One step of vLLM's own weight transfer, which the learner drives."""
        self._batcher.alone(lambda: self._engine.collective_rpc(method, args=arguments))

    def adopt(self, version: int) -> None:
        """What is cached for prompts belongs to the old weights."""
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM did not clear its prefix cache")
        self.version = version

    def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[tuple[Sample, ...]]:
        """Calls from several threads share the engine's batches."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        settings = [
            SamplingParams(
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                max_tokens=sampling.max_tokens,
                stop_token_ids=list(sampling.stop_ids),
                seed=seed,
                logprobs=0,
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            for prompt in prompts
            for seed in prompt.seeds
        ]
        inputs = [{"type": "token", "prompt_token_ids": list(p.token_ids)} for p in prompts for _ in p.seeds]
        version, results = self._batcher.generate(list(zip(inputs, settings, strict=True)), before=self._wake)
        samples = (_sample(result.outputs[0], version) for result in results)
        return [tuple(next(samples) for _ in prompt.seeds) for prompt in prompts]

    def _wake(self) -> int:
        """Returns the version of the weights."""
        if self._engine.llm_engine.is_sleeping():
            self._engine.wake_up()
        return self.version


def _sample(output: Any, version: int) -> Sample:
    logprobs = tuple(step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True))
    return Sample(tuple(output.token_ids), logprobs, "stop" if output.finish_reason == "stop" else "length", version)
