# Each change of language and subject calls on other experts.
requests:
  - name: en
    prompt: Explain how a lighthouse lens concentrates light, and why ships still rely on lighthouses. Write three paragraphs.
  - name: ja
    prompt: 日本の四季それぞれの特徴と、季節ごとの代表的な行事や食べ物について、詳しく説明してください。
  - name: zh
    prompt: 请详细介绍茶叶从采摘到成品的制作过程，并比较绿茶、红茶和乌龙茶的区别。
  - name: de
    prompt: Beschreibe ausführlich, wie eine Wärmepumpe funktioniert und worauf man beim Einbau in einem Altbau achten sollte.
