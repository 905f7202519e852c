import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from repairgym.common.errors import InfrastructureError, InputError
from repairgym.rewards import trainers
from repairgym.rewards.trainers import compute_score, trl_reward
from repairgym.tasks.replies.fences import fence
from repairgym.tasks.sources import load_tasks
from support import stdio_task

ADD = stdio_task("print(0)\n", ("1\n", "2\n"), ("0\n", "1\n")).model_dump(mode="json")
RIGHT, HALF = fence("print(int(input()) + 1)\n", "python"), fence("print(2)\n", "python")


def test_verl_gives_a_task_as_json_or_by_id():
    assert compute_score("any", HALF, json.dumps(ADD), {"index": 0}, partial_credit=0.5) == {"score": 0.25, "acc": 0}
    task = load_tasks("builtin:micro:2")[1]
    assert compute_score("any", fence(task.reference["main.py"], ""), task.id, tasks="builtin:micro:2")["acc"] == 1
    with pytest.raises(InputError, match="there is no task 'micro/1'"):
        compute_score("any", RIGHT, "micro/1")


def test_trl_gives_text_or_messages():
    completions = [RIGHT, [{"role": "assistant", "content": HALF}], ""]
    assert trl_reward()(prompts=["p"] * 3, completions=completions, task=[ADD] * 3, trainer_state=None) == [1, 0.5, 0]
    with pytest.raises(InputError, match="needs a column 'task'"):
        trl_reward()(prompts=["p"], completions=[RIGHT])


class Server(BaseHTTPRequestHandler):
    """Says that three of four tests pass, with whatever else its server's `more` holds."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"status": "failed", "passed": 3, "total": 4, **self.server.more}).encode())


def test_a_server_that_credits_other_tests_is_refused():
    with HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"url": f"http://127.0.0.1:{server.server_port}", "partial_credit": 0.5}
        server.more = {"credit": 0.5, "credit_for": "fixed"}
        assert compute_score("any", HALF, ADD, **settings) == {"score": 0.25, "acc": 0}
        for server.more in ({}, {"credit": 0.75}):
            with pytest.raises(InputError, match="did not give credit for `fixed` tests"):
                compute_score("any", HALF, ADD, **settings)
        server.shutdown()


class FailingServer(Server):
    def do_POST(self):
        if not self.server.statuses:
            return super().do_POST()
        self.rfile.read(int(self.headers["Content-Length"]))
        return self.send_error(self.server.statuses.pop())


def test_a_servers_failure_is_retried_and_its_refusal_is_not(monkeypatch):
    monkeypatch.setattr(trainers._post.retry, "sleep", lambda seconds: None)
    with HTTPServer(("127.0.0.1", 0), FailingServer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"url": f"http://127.0.0.1:{server.server_port}", "partial_credit": 0.5}
        server.more, server.statuses = {"credit": 0.5, "credit_for": "fixed"}, [504] * 7
        assert compute_score("any", HALF, ADD, **settings) == {"score": 0.25, "acc": 0}
        server.statuses = [504] * 8
        with pytest.raises(InfrastructureError, match="no verdict in 8 tries"):
            compute_score("any", HALF, ADD, **settings)
        server.statuses = [422]
        with pytest.raises(InputError, match="refused the request"):
            compute_score("any", HALF, ADD, **settings)
        server.shutdown()


@pytest.mark.slow
def test_trls_grpo_trainer_takes_steps_on_the_reward(tiny_model, tmp_path):
    """The model is first taught two replies to one prompt, so that its samples earn different rewards."""
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_model), AutoTokenizer.from_pretrained(tiny_model)
    texts = [f"Fix{fence(f'print({n})', '')}{tokenizer.eos_token}" for n in (2, 5)]
    batch, optimizer = tokenizer(texts, return_tensors="pt")["input_ids"], torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(60):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    sizes = {"per_device_train_batch_size": 16, "num_generations": 16, "max_completion_length": 24, "max_steps": 8}
    config = GRPOConfig(
        tmp_path,
        learning_rate=1e-3,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
        **sizes,
    )
    rows = Dataset.from_list([{"prompt": "Fix", "task": json.dumps(ADD)}] * 8)
    trainer = GRPOTrainer(model, reward_funcs=trl_reward(), args=config, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    rewards = [row["rewards/repair/mean"] for row in trainer.state.log_history if "reward" in row]
    print(rewards)
    assert len(rewards) == 8
    assert 0 < rewards[0] < rewards[-1] <= 0.5
