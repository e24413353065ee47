#!/usr/bin/env bash
# Regenerates this machine's folder in results/. Run nothing else meanwhile.
#
# Usage: DFA_EXTRAS=peers scripts/run scripts/results.sh PART...
# Parts: runs scaling peers interfaces gestures stability accuracy bf16 tensor profile plans startup
#        blocks depth links
#        and, where the machine has them: gpu (a GPU), threads and pipeline (16 cores)
#
#   MNIST, FASHION_MNIST, CIFAR10  where those are (default: downloaded by name)
#   GESTURES        a folder with gestures-train.csv.gz and gestures-test.csv.gz
#   TEXT            Tiny Shakespeare
#   TABLES          a folder with iris, penguins, winequality-red and abalone, as CSV
set -euo pipefail
mnist=${MNIST:-mnist} cifar10=${CIFAR10:-cifar10}
out=$(python -c 'from dfa.bench.jobs import result_path; print(result_path(None, "").parent)')
deep=(--data "$mnist" --batch-size 128)
bench() { python -m dfa.bench "$@"; }

for part in "$@"; do
  case $part in
    runs)
      scratch=$(mktemp -d)
      for seed in 0 1 2; do
        python -m dfa.train --seed $seed --out "$scratch/curves/aligned-$seed"
        python -m dfa.train --seed $seed --feedback independent --out "$scratch/curves/independent-$seed"
        python -m dfa.train --seed $seed --rule backprop --out "$scratch/curves/backprop-$seed"
      done
      mpiexec -n 15 python -m dfa.train --out "$scratch/15"
      mpiexec -n 2 python -m dfa.train "${deep[@]}" --layers 8x512 --epochs 2 --validation 0.9 --delay 1 --trace 6 --out "$scratch/delay"
      python -m dfa.plot "$scratch/15" "$scratch/delay" --out "$scratch"
      python -m dfa.plot "$scratch/curves" --out "$scratch"
      cp "$scratch"/{learning,ranks-15,timeline-delay}.png "$out"
      rm -r "$scratch"
      bench speedup --repeats 2
      ;;
    scaling)
      bench scaling --data "${FASHION_MNIST:-fashion-mnist}" --layers 8x512 --batch-size 256 --steps 60 --validation 0.01
      bench speedup --rule dfa --ranks 2,5,15
      ;;
    pipeline)
      bench speedup --device opencl:cpu --rule dfa --ranks 2,5,15 --repeats 2
      bench speedup --device opencl:cpu --rule dfa --name speedup-14x784 "${deep[@]}" --layers 14x784 --epochs 1 --validation 0.6 --ranks 4,8,16 --delay 8 --repeats 1
      ;;
    peers | accuracy | bf16 | gpu | threads | profile) bench "$part" --mnist "$mnist" --cifar10 "$cifar10" --fashion-mnist "${FASHION_MNIST:-fashion-mnist}" ;;
    depth) bench depth --text "$TEXT" --cifar10 "$cifar10" --fashion-mnist "${FASHION_MNIST:-fashion-mnist}" ;;
    links) bench links --text "$TEXT" --fashion-mnist "${FASHION_MNIST:-fashion-mnist}" ;;
    interfaces) bench interfaces --mnist "$mnist" ${TABLES:+--tables "$TABLES"} ;;
    gestures) bench gestures --data "$GESTURES/gestures-train.csv.gz" --test-data "$GESTURES/gestures-test.csv.gz" ;;
    blocks)
      bench blocks
      bench speedup --name speedup-transformer --preset shakespeare --data "$TEXT" --steps 60 --validation 0.01 --rule dfa --ranks 2 --micro-batches 4 --delay 1 --repeats 2
      ;;
    tensor | plans | startup) bench "$part" ;;
    stability) bench stability --mnist "$mnist" ;;
    *) echo "error: there is no part named $part" >&2 && exit 2 ;;
  esac
done
