# BoostAPR at the paper's scale, for 32 GPUs of 80 GB. It has been validated, and never run.
# It needs Docker, the `defects4j` command, and checkouts of HumanEval-Java and QuixBugs in the working directory.
model: Qwen/Qwen2.5-Coder-32B-Instruct
tasks:
  train: SWE-Gym/SWE-Gym
  held_out: 100
  benchmarks:
    swe-bench-verified: SWE-bench/SWE-bench_Verified
    defects4j: defects4j:all
    humaneval-java: humaneval-java
    quixbugs: QuixBugs:java
env: {reply_format: diff, reasoning: true, max_prompt_tokens: 8192, max_reply_tokens: 2048}
gpus: auto
cluster: {expected_gpus: 32}
rollout: {backend: vllm}
executor: {workers: 16, cpus: 8}
learner: {lora: {rank: 64, alpha: 128}}
stages:
  - kind: demonstrations
    teacher: {model: teacher, endpoint: "http://localhost:8000/v1", concurrency: 32}
  - {kind: sft, epochs: 3, batch_tasks: 32, lr: 2.0e-5}
  - {kind: samples, group_size: 4}
  - {kind: sequence_reward, model: Qwen/Qwen2.5-Coder-7B-Instruct, epochs: 5, batch_tasks: 16, lr: 1.0e-5, head_lr: 1.0e-3}
  - {kind: line_reward, model: Qwen/Qwen2.5-Coder-7B-Instruct, epochs: 5, batch_tasks: 16, lr: 1.0e-5, head_lr: 1.0e-3}
  - kind: ppo
    steps: 300
    batch_tasks: 64
    group_size: 4
    critic_warmup_steps: 10
    gae_horizon: 1.0
    max_staleness: 2
    rewards:
      - {kind: learned, sequence: sequence_reward, line: line_reward}
      - {kind: format}
