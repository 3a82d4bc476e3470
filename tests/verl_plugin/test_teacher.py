"""verl's own teacher managers score tokens on an engine."""

import asyncio

import pytest
import torch
from rollouts import PROMPTS
from training import ON_THE_CPU, configuration
from verl.experimental.teacher_loop.teacher_manager import AsyncTeacherLLMServerManager
from verl.experimental.teacher_loop.teacher_model import MultiTeacherModelManager
from verl.single_controller.ray import RayResourcePool

from moiety import bundled
from rig import oracle
from rig.models import load_model

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_teacher_scores_like_transformers():
    teacher = "distillation.teacher_models.teacher_model"
    config = configuration(
        bundled.MODEL,
        "distillation.enabled=True",
        "distillation.nnodes=1",
        "distillation.n_gpus_per_node=1",
        "distillation.distillation_loss.loss_mode=forward_kl_topk",
        f'{teacher}.model_path="{bundled.MODEL}"',
        f"{teacher}.inference.tensor_model_parallel_size=1",
        f"+{teacher}.inference.engine_kwargs.moiety={ON_THE_CPU}",
    )
    clients = MultiTeacherModelManager(config, RayResourcePool([1])).get_client()
    tokens = PROMPTS[0]
    expected = oracle.logits(load_model(bundled.MODEL), [tokens])[0][:-1].log_softmax(-1)

    for loss, wanted_ids in [("forward_kl_topk", expected.topk(32).indices), ("k3", torch.tensor(tokens)[1:, None])]:
        config.distillation.distillation_loss.loss_mode = loss
        ids, logprobs = asyncio.run(
            AsyncTeacherLLMServerManager(config, clients).compute_teacher_logprobs_single(tokens)
        )
        assert ids[:-1].tolist() == wanted_ids.tolist() and not ids[-1].any()
        torch.testing.assert_close(logprobs[:-1], expected.gather(1, wanted_ids), atol=oracle.CPU_TOLERANCE, rtol=0)
