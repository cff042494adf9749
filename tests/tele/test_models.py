"""Real models from the hub through unmodified transformers, on a worker and on the CPU."""

import copy
import subprocess

import pytest
import torch

from tests.support.helpers import ROOT, environment, process
from tests.support.torch_comparing import ON_GPU, assert_same

pytestmark = [pytest.mark.unsampled, pytest.mark.timeout(400), pytest.mark.filterwarnings("ignore")]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILBERT = "distilbert/distilbert-base-uncased"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def transformers():
    pytest.importorskip("tqdm").tqdm.monitor_interval = 0  # Otherwise it leaves a thread behind.
    return pytest.importorskip("transformers")


def test_generate_gives_the_same_tokens(transformers, tele, exact):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    prompts = tokenizer(["Gravity is", "The capital of France is"], return_tensors="pt", padding=True)
    ways = [{"do_sample": False}, {"num_beams": 2, "do_sample": False}, *[{"do_sample": True, "top_p": 0.9}] * exact]

    def generate(device):
        torch.manual_seed(0)
        return [model.to(device).generate(**prompts.to(device), max_new_tokens=8, **way).tolist() for way in ways]

    assert generate("cpu") == generate("tele:0")


def test_the_chat_example_gives_the_answer_of_a_local_pipeline(transformers, workers):
    chat = transformers.pipeline("text-generation", SMOL, device="cpu", dtype="float32")
    expected = chat(CHAT, max_new_tokens=40, do_sample=False)[0]["generated_text"][-1]["content"]
    with process(ROOT / "examples/torch_chat.py", env=environment(workers), stderr=subprocess.DEVNULL) as child:
        assert child.communicate()[0] == expected + "\n"
    assert "Paris" in expected


def test_fine_tuning_gives_the_same_losses(transformers, tele, exact, tmp_path):
    dropout = {} if exact else {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0}
    start = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT, **dropout)
    texts = ["A fine film.", "Dull from start to end.", "I loved every minute of it!", "Awful."]
    batch = transformers.AutoTokenizer.from_pretrained(DISTILBERT)(texts, return_tensors="pt", padding=True)

    def train(device):
        torch.manual_seed(0)
        model, losses = copy.deepcopy(start).to(device).train(), []
        optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
        for _ in range(6):
            loss = model(**batch.to(device), labels=torch.tensor([1, 0, 1, 0], device=device)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        model.save_pretrained(tmp_path)
        return losses, type(model).from_pretrained(tmp_path).classifier.weight

    expected = train("cpu")
    assert_same(train("tele:0"), expected, **({"rtol": 1e-4, "atol": 1e-4} if exact else ON_GPU))
    assert expected[0][-1] < expected[0][0]


def test_whisper_gives_the_same_tokens(transformers, tele):
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    chirp = torch.linspace(0, 150, 32000).square().sin().numpy()
    features = extractor(chirp, sampling_rate=16000, return_tensors="pt").input_features
    expected = model.generate(features, max_new_tokens=12).tolist()
    assert model.to("tele:0").generate(features.to("tele:0"), max_new_tokens=12).tolist() == expected


def test_a_resnet_gives_the_same_logits_and_gradients(transformers, tele):
    start, images = (
        transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"),
        torch.rand(2, 3, 96, 96),
    )

    def run(device):
        model = copy.deepcopy(start).to(device)
        with torch.no_grad():
            logits = model(images.to(device)).logits
        model.train()(images.to(device), labels=torch.tensor([1, 2], device=device)).loss.backward()
        return logits, model.classifier[1].weight.grad, next(model.buffers())

    assert_same(run("tele:0"), run("cpu"), **ON_GPU)
