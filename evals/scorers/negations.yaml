# Words that may turn a clause into its opposite. Near one, the name of a class or an option is no clear answer.
words:
  Arabic, Hebrew, Persian: [لا, ليس, ليست, غير, لم, لن, לא, אינו, אינה, אין, نیست, نه]
  Czech, Polish, Slovak, Croatian: [ne, není, nejde, nie, nije, nigdy]
  Danish, Norwegian, Swedish: [ikke, inte, ej, ingen, inget, aldrig, aldri]
  Dutch: [niet, geen, nooit]
  English: [not, no, non, never, neither, nor, none, nothing, cannot, hardly, unlikely, unrelated, without, doubt, except]
  Finnish, Hungarian, Romanian, Greek: [ei, eikä, nem, sem, nu, δεν, όχι, μη]
  French: [pas, jamais, aucun, aucune, ni, rien]
  German: [nicht, kein, keine, keinen, keinem, keiner, keineswegs, weder, kaum, nichts]
  Hindi, Bengali: [नहीं, न, না, নয়]
  Indonesian, Turkish, Vietnamese: [tidak, bukan, değil, değildir, yok, không, chẳng]
  Italian, Portuguese, Spanish: [mai, nessun, nessuna, né, não, nunca, nenhum, tampoco, ningún, ninguna]
  Russian, Ukrainian: [не, нет, ни, ні]
# These count inside a word too.
parts: ["n't", 不, 没, 非, 无, ない, ません, なく, 아니, 아닙, 아님, 않, ไม่]
