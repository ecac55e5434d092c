"""The public models that the tests use."""

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google/flan-t5-small"
WHISPER = "openai/whisper-tiny"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"

# Only the tokenizers and configs of these are loaded.
GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
BART = "facebook/bart-large-cnn"
