#!/usr/bin/env bash
# From raw text to a small assistant that uses a calculator, on a CPU and with no download.
#
#   examples/tour.sh [FOLDER]
#
# These are the commands that you would type, so copy the script and put your own files in. Each command goes on where it
# stopped, or does nothing once it is done. So after a stop, run the script again.
set -euo pipefail
examples=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:-runs/tour}"
cd "${1:-runs/tour}"

# On a GPU, leave out `small` and `--model demo`. Compiling would take longer than it saves in runs this short.
small=(--max-seq-len 256 --no-compile)
task=(--reward answer --tools calculator --max-new-tokens 64)
set -v

# Write the raw text, conversations that use the calculator, questions to practise on, and a test set.
python "$examples/tour_data.py" data

# 1. Remove copies and leaked test questions from the raw text.
minimind-ds clean data/raw.jsonl --against data/test.jsonl --out cleaned

# 2. Pretraining teaches the language. One pass keeps the tour short; without --epochs, so little text would get seven.
minimind-ds train --data cleaned/kept --model demo --epochs 1 --out pretrained "${small[@]}"

# 3. Fine-tuning teaches the model to chat and to call the calculator. These conversations often do without it, so the
#    model learns to guess as well. The next three stages cure that.
minimind-ds train --data data/conversations.jsonl --init-from pretrained --out fine-tuned "${small[@]}"

# 4. The model answers new questions. Its right replies are added to the conversations, since training on so few alone
#    can undo what it has learnt.
minimind-ds generate fine-tuned --data data/practice-1.jsonl --out checked.jsonl "${task[@]}" \
  --samples 8 --temperature 1 --keep best --min-reward 1
minimind-ds train --data data/conversations.jsonl checked.jsonl --init-from fine-tuned --out self-taught "${small[@]}"

# 5. DPO teaches it to prefer its right replies to its wrong ones. A high temperature draws out its mistakes.
#    Both replies of a pair share a row, so rows are longer.
minimind-ds generate self-taught --data data/practice-2.jsonl --out pairs.jsonl "${task[@]}" \
  --samples 4 --temperature 1.5 --keep pairs
minimind-ds train --data pairs.jsonl --init-from self-taught --out dpo --max-seq-len 512 --no-compile

# 6. In GRPO it tries each question 8 times, with the calculator, and learns from the tries that went best.
minimind-ds train --data data/practice-3.jsonl --init-from dpo --out grpo "${task[@]}" "${small[@]}"

# 7. Export it for llama.cpp and ollama.
minimind-ds export grpo --out assistant.gguf

# Judge each stage by its answers to the test set, and talk to the result.
stages=(pretrained fine-tuned self-taught dpo grpo)
for stage in "${stages[@]}"; do
  minimind-ds eval "$stage" --data data/test.jsonl "${task[@]}" --json >"$stage.json"
done
python "$examples/tour_table.py" "${stages[@]}"
minimind-ds generate grpo --chat --tools calculator --temperature 0 --prompt "Multiply 786 pens by 403."
