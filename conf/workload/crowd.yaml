# These are for workload.concurrency. No two share a subject, so the streams of a batch call on different experts.
ignore_eos: true
requests:
  - {name: bread, prompt: "Explain why bread rises, and what goes wrong when it does not."}
  - {name: python, prompt: "Write a Python function that merges overlapping intervals, with tests."}
  - {name: letter, prompt: "Draft a polite letter asking my landlord to repair the heating."}
  - {name: primes, prompt: "Prove that there are infinitely many primes, step by step."}
  - {name: story, prompt: "Tell a bedtime story about a fox who is afraid of the dark."}
  - {name: sql, prompt: "Design an SQL schema for a lending library, and explain each table."}
  - {name: rome, prompt: "What brought the Roman Republic to an end? Give the main causes."}
  - {name: fr, prompt: "Propose un itinéraire de trois jours à vélo en Bretagne."}
  - {name: vaccines, prompt: "How does a vaccine teach the immune system? Answer in detail."}
  - {name: shell, prompt: "Write a shell script that backs up a folder and keeps seven copies."}
  - {name: loan, prompt: "Compare a fixed and a variable mortgage, with a worked example."}
  - {name: es, prompt: "Explica cómo se forman los huracanes y cómo se mide su fuerza."}
  - {name: chess, prompt: "Teach a beginner the ideas behind three common chess openings."}
  - {name: poem, prompt: "Write a long poem about a night train that crosses the mountains."}
  - {name: garden, prompt: "Plan a year in a small vegetable garden, month by month."}
  - {name: ja, prompt: "初めて一人暮らしをする学生に、節約の方法を教えてください。"}
