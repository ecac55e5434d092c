"""One blocking call for each way to write a prompt."""

from promptwire import Bridge, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    params = SamplingParams(temperature=0, max_tokens=12, stop=".")
    with Bridge(MODEL, dtype="float32") as bridge:
        text = "The capital of France is"
        ids = bridge.preprocessor.token_ids(text)
        print("text:", bridge.complete(text, params).text)
        print("ids:", bridge.complete({"prompt_token_ids": ids}, params).text)
        print("embeddings:", bridge.complete({"prompt_embeds": bridge.embed(ids)}, params).text)

        question = {"role": "user", "content": "What is the capital of Spain?"}
        print("chat:", bridge.complete({"messages": [question]}, params).text)


# vLLM starts its workers by importing this file.
if __name__ == "__main__":
    main()
