# Coffee-Gym with 7B models, for one node with eight GPUs of 80 GB. It has been validated, and never run.
# It needs tasks with tests and feedback in coffee/; see docs/histories.md.
model: Qwen/Qwen2.5-Coder-7B-Instruct
tasks:
  train: coffee/train.jsonl
  held_out: coffee/held_out.jsonl
  benchmarks: {humanevalfix: "bigcode/humanevalpack:python"}
env: {max_prompt_tokens: 2048, max_reply_tokens: 192}
editor:
  model: editor
  edits: 2
  env: {reply_format: whole, max_prompt_tokens: 2304, max_reply_tokens: 1024}
  rollout: {backend: vllm}
gpus: auto
cluster: {expected_gpus: 8}
rollout: {backend: vllm}
executor: {workers: 4, cpus: 8, max_timeouts: 1}
learner: {lora: {rank: 64, alpha: 16}}
stages:
  - {kind: editor, name: with-keywords, keywords: true, epochs: 1, batch_tasks: 64, lr: 2.0e-4}
  - {kind: editor, epochs: 1, batch_tasks: 64, lr: 2.0e-4}
  - {kind: sft, epochs: 1, batch_tasks: 64, lr: 2.0e-4}
  - kind: ppo
    steps: 300
    batch_tasks: 32
    group_size: 4
    critic_warmup_steps: 10
    gae_horizon: 1.0
    rewards:
      - {kind: execution, credit_for: fail_to_pass} # CoffeeEval counts all of a program's tests.
      - {kind: leak, weight: 0.5}
      - {kind: cut_off}
