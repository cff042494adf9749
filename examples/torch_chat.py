"""Chats with SmolLM2 through unmodified transformers. Only `device=` and one import differ from a local program.

It uses the workers in TELETENSOR_CLUSTER, or else starts local ones.
"""

import sys

from transformers import pipeline

import teletensor.torch  # noqa: F401

chat = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", device="tele:0", dtype="float32")
question = " ".join(sys.argv[1:]) or "What is the capital of France?"
(answer,) = chat([{"role": "user", "content": question}], max_new_tokens=40, do_sample=False)
print(answer["generated_text"][-1]["content"])
