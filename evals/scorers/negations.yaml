# Words that may turn a clause into its opposite. Near one, the name of a class or an option is no clear answer.
words:
  Arabic, Hebrew, Persian: [لا, ليس, ليست, غير, لم, لن, לא, אינו, אינה, אין, نیست, نه]
  Czech, Polish, Slovak, Croatian: [ne, není, nejde, nie, nije, nigdy]
  Danish, Norwegian, Swedish: [ikke, inte, ej, ingen, inget, aldrig, aldri]
  Dutch: [niet, geen, nooit]
  English: [not, no, non, never, neither, nor, none, nothing, cannot, hardly, unlikely, unrelated, without, doubt, except, ruled]
  Finnish, Hungarian, Romanian, Greek: [ei, eikä, nem, sem, nu, δεν, όχι, μη]
  French: [pas, jamais, aucun, aucune, ni, rien]
  German: [nicht, kein, keine, keinen, keinem, keiner, keineswegs, weder, kaum, nichts]
  Hindi, Bengali: [नहीं, न, না, নয়]
  Indonesian, Turkish, Vietnamese: [tidak, bukan, değil, değildir, yok, không, chẳng]
  Italian, Portuguese, Spanish: [mai, nessun, nessuna, né, não, nunca, nenhum, tampoco, ningún, ninguna]
  Russian, Ukrainian: [не, нет, ни, ні]
# These negate the very next word in languages that we lack. They help where a clause is too short to tell its language.
particles: [si, sio, siyo, nid, ekki, mhux, nėra, nuk, akusiyo]
# The languages of `words`, and those of `parts`. In any other, a class inside a sentence is no clear answer.
languages: [ar, he, fa, cs, pl, sk, hr, da, no, nb, nn, sv, nl, en, fi, hu, ro, el, fr, de, hi, bn, id, tr, vi, it, pt, es,
            ru, uk, zh, ja, ko, th]
# These count inside a word too.
parts: ["n't", 不, 没, 非, 无, ない, ません, なく, 아니, 아닙, 아님, 않, ไม่]
# A reply with one of these declines to answer.
declines: [unanswerable, no answer, not answerable, cannot, can't, unable to, impossible to, not possible to, don't know,
           do not know, unknown, not mention, n't mention, no mention, not say, n't say, not state, not specif, n't specif,
           not provide, n't provide, not contain, n't contain, not given, not in the, no information, not enough info,
           insufficient, keine antwort, keine angabe, nicht beantwort, weiß nicht, weiß es nicht, nicht erwähnt,
           nicht genannt, unbekannt, ne sais pas, pas de réponse, impossible de, pas mentionn, no lo sé, no sé, no se puede,
           no se menciona, sin respuesta, non lo so, não sei, weet het niet, не знаю, нет ответа, 不知道, 无法, わかりません, 알 수 없]
