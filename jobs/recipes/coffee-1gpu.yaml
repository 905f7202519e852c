# Coffee-Gym with a small coder model and LoRA, for one GPU of 40 GB. It has been validated, and never run.
# It needs tasks with tests and feedback in coffee/; see docs/histories.md.
model: Qwen/Qwen2.5-Coder-1.5B-Instruct
tasks:
  train: coffee/train.jsonl
  held_out: coffee/held_out.jsonl
  benchmarks: {humanevalfix: "bigcode/humanevalpack:python"}
env: {max_prompt_tokens: 1536, max_reply_tokens: 128}
editor:
  model: editor
  env: {reply_format: whole, max_prompt_tokens: 1792, max_reply_tokens: 768}
  rollout: {backend: vllm}
gpus: auto
cluster: {expected_gpus: 1}
rollout: {backend: vllm}
executor: {max_timeouts: 1}
learner: {lora: {rank: 64, alpha: 16}}
stages:
  - {kind: editor, name: with-keywords, keywords: true, steps: 500, batch_tasks: 32, lr: 2.0e-4}
  - {kind: editor, steps: 500, batch_tasks: 32, lr: 2.0e-4}
  - {kind: sft, steps: 500, batch_tasks: 32, lr: 2.0e-4}
  - kind: ppo
    steps: 100
    batch_tasks: 16
    group_size: 4
    critic_warmup_steps: 5
    gae_horizon: 1.0
    rewards:
      - {kind: execution, credit_for: fail_to_pass} # CoffeeEval counts all of a program's tests.
      - {kind: leak, weight: 0.5}
      - {kind: cut_off}
