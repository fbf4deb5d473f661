# Four languages in sequence, as in `languages`, with prompts long enough to time.
ignore_eos: true
requests:
  - name: en
    prompt: >-
      I help to run a small museum in a former lighthouse on a rocky coast. The tower was built of granite and first burned
      whale oil, then paraffin, and was electrified between the wars. Its great lens, made of hundreds of glass prisms in a
      brass frame, still floats on its original bearing, and a child can turn it with one finger. Most of our visitors are
      families who have walked over from the beach, and they keep asking the same things: why the lens has rings, why the
      light seems to flash although the lamp never goes out, how far away it can be seen, and why anyone needs it now that
      every boat has satellite navigation. Our present signs were written by an engineer, and nobody reads them. Please write
      a new text for the lantern room that answers these questions in plain words, and end with an experiment to try at home.
  - name: ja
    prompt: >-
      来年の四月から一年間、海外の友人が初めて日本に滞在します。京都に住みますが、休みには各地を旅行したいそうです。
      料理と写真が好きで、人混みは少し苦手です。春の花見、夏の祭り、秋の紅葉、冬の温泉には特に興味がありますが、
      梅雨や台風のことはまだ知りません。季節ごとの気候と服装、代表的な行事、旬の食べ物をまとめた案内を書いてください。
  - name: zh
    prompt: >-
      我家在福建山区有一片老茶园，海拔八百米左右，常年多雾。过去我们只把鲜叶卖给附近的工厂，收入很不稳定。
      今年我想建一个小作坊，自己加工，再通过网络卖给城里的客人。可是我只会采茶，不懂萎凋、杀青、揉捻、发酵和烘焙，
      也不知道该做绿茶、红茶还是乌龙茶。请详细比较这三种茶的制作过程、所需设备和常见的失败原因，并给我一个建议。
  - name: de
    prompt: >-
      Wir wohnen in einem Backsteinhaus aus den dreißiger Jahren mit rund 140 Quadratmetern Wohnfläche. Das Dach wurde vor
      zehn Jahren gedämmt, die Fenster sind doppelt verglast, die Außenwände sind noch im ursprünglichen Zustand. Geheizt
      wird mit einem alten Ölkessel und gusseisernen Heizkörpern, im Winter mit etwa sechzig Grad Vorlauf. Der Garten ist
      klein, und das Schlafzimmer der Nachbarn liegt nur fünf Meter entfernt. Ein Installateur rät uns zu einer Wärmepumpe,
      ein anderer rät dringend davon ab. Erkläre uns, wie eine Wärmepumpe funktioniert, wie wir selbst prüfen können, ob
      unser Haus geeignet ist, und in welcher Reihenfolge wir vorgehen sollten.
