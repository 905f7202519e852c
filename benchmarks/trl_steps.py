"""TRL's side of `contest.py`, which runs this with the TRL to measure on PYTHONPATH. Its rewards cost it nothing."""

import json
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

REPLY_LENGTHS: list[int] = []
ON_GPU = torch.cuda.is_available()
DTYPE = "bfloat16" if ON_GPU else "float32"


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *_, **__) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.times.append(time.monotonic())

    on_step_end = on_train_begin


def common(job: dict) -> dict:
    """Its default of gradient checkpointing would slow it down, and on a CPU so would that of bfloat16."""
    micro_batch = min(job["micro_batch"], num_samples := job["prompts"] * job["samples"])
    return {
        "output_dir": job["folder"],
        "use_cpu": not ON_GPU,
        "bf16": ON_GPU,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": num_samples // micro_batch,
        "learning_rate": job["lr"],
        "temperature": 1.0,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def ppo(job: dict, tokenizer, model):
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    num_samples = job["prompts"] * job["samples"]
    prompts = [tokenizer.apply_chat_template(each, add_generation_prompt=True)["input_ids"] for each in job["messages"]]
    data = Dataset.from_dict({"input_ids": [ids for ids in prompts for _ in range(job["samples"])]})
    critic = AutoModelForSequenceClassification.from_pretrained(job["model"], num_labels=1, dtype=torch.float32)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8, "num_attention_heads": 1}
    tiny = type(model.config)(vocab_size=model.config.vocab_size, num_hidden_layers=1, num_labels=1, **sizes)
    config = PPOConfig(
        **common(job),
        total_episodes=job["steps"] * num_samples,
        num_ppo_epochs=1,
        kl_coef=job["kl"],
        response_length=job["reply_tokens"],
        local_rollout_forward_batch_size=num_samples,
        num_sample_generations=0,
    )
    reward = AutoModelForSequenceClassification.from_config(tiny)
    return PPOTrainer(config, tokenizer, model, None, reward, data, critic, eval_dataset=data)


def prepare_vllm() -> None:
    """TRL has no setting for vLLM's precision, and cannot update weights that vLLM has repacked for the CPU."""
    from trl.generation import vllm_generation
    from vllm.model_executor.layers.linear import LinearBase

    vllm_generation.LLM = partial(vllm_generation.LLM, dtype="float32")
    LinearBase._cpu_skip_gemm_dispatch = True


def grpo(job: dict, tokenizer, model):
    from trl import GRPOConfig, GRPOTrainer

    def reward(completion_ids, **_):
        REPLY_LENGTHS.extend(map(len, completion_ids))
        return [sum(ids) % 7 / 7 for ids in completion_ids]

    if job["vllm"] and not ON_GPU:
        prepare_vllm()
    config = GRPOConfig(
        **common(job),
        max_steps=job["steps"],
        num_generations=job["samples"],
        beta=job["kl"],
        max_completion_length=job["reply_tokens"],
        shuffle_dataset=False,
        model_init_kwargs={"dtype": DTYPE},
        use_vllm=job["vllm"],
        generation_kwargs={"ignore_eos": True} if job["vllm"] else {"min_new_tokens": job["reply_tokens"]},
        vllm_mode="colocate",
        vllm_max_model_length=2 * job["prompt_tokens"] + job["reply_tokens"],
        use_liger_kernel=job.get("liger", False),
        vllm_importance_sampling_correction=False,  # It would cost a forward pass.
    )
    data = Dataset.from_dict({"prompt": job["messages"]})
    return GRPOTrainer(model, reward, config, data, processing_class=tokenizer)


if __name__ == "__main__":
    import trl

    job = json.loads(Path(sys.argv[1]).read_text())
    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=DTYPE)
    trainer = {"ppo": ppo, "grpo": grpo}[job["kind"]](job, tokenizer, model)
    trainer.add_callback(clock := Clock())
    trainer.train()
    steps = [end - start for start, end in pairwise(clock.times)]
    reply_tokens = fmean(REPLY_LENGTHS or [job["reply_tokens"]])  # PPO has no stop token.
    result = {"version": trl.__version__, "reply_tokens": reply_tokens, "step_seconds": steps}
    Path(job["folder"], "result.json").write_text(json.dumps(result))
