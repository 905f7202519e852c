"""Linear layers in oneDNN give torch's own results. oneDNN runs on any x86 processor, so all of them test it."""

import copy

import pytest
import torch

from repairgym.actors.cpu_matmul import use_onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")


def outputs_and_gradients(layer, inputs):
    inputs = inputs.clone().requires_grad_()
    outputs = layer(inputs)
    outputs.square().sum().backward()
    return outputs, inputs.grad, *(parameter.grad for parameter in layer.parameters())


def ran_in_onednn(layer, inputs):
    with torch.profiler.profile() as profiler:
        layer(inputs)
    return "aten::mkldnn_linear" in {event.key for event in profiler.key_averages()}


@pytest.mark.parametrize("rows", [(16,), (37,), (3, 21)])
@pytest.mark.parametrize(("bias", "is_trained"), [(False, True), (True, True), (True, False)])
def test_outputs_and_gradients_are_those_of_the_plain_layer(rows, bias, is_trained):
    torch.manual_seed(0)
    plain, inputs = torch.nn.Linear(512, 640, bias).requires_grad_(is_trained), torch.randn(*rows, 512)
    use_onednn(changed := copy.deepcopy(plain))
    assert ran_in_onednn(changed, inputs)
    expected = outputs_and_gradients(plain, inputs)
    torch.testing.assert_close(outputs_and_gradients(changed, inputs), expected, atol=1e-4, rtol=1e-5)


def test_a_layer_uses_the_weights_that_it_is_given_later():
    use_onednn(layer := torch.nn.Linear(512, 512, bias=False))
    layer(inputs := torch.randn(16, 512))
    layer.load_state_dict({"weight": torch.eye(512)})
    torch.testing.assert_close(layer(inputs), inputs)


@pytest.mark.parametrize(
    ("width", "num_rows", "dtype"), [(128, 64, torch.float32), (512, 1, torch.float32), (512, 64, torch.bfloat16)]
)
def test_small_products_and_other_precisions_are_left_to_torch(width, num_rows, dtype):
    use_onednn(layer := torch.nn.Linear(width, width, dtype=dtype))
    assert not ran_in_onednn(layer, torch.randn(num_rows, width, dtype=dtype))
