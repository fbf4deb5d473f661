# @package _global_
# One short prompt with a long answer. Its own system message keeps today's date, which a template may add, out of the ids.
workload:
  requests:
    - name: prefectures
      system: あなたは丁寧なアシスタントです。
      prompt: 日本の47都道府県を北から順にすべて挙げ、それぞれの県庁所在地と名物を書いてください。
  warmup_tokens: 150
  max_tokens: 600
  seeds: [101, 102, 103]
  ignore_eos: true

sampling:
  temperature: 0.7
  top_p: 0.8
  top_k: 20
