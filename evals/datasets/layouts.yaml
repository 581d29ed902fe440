# What is understood of a file without being told. Names match in any letter case.

names:
  # The parts of one user turn. All that a row has are sent, in this order.
  instructions: [instruction]
  texts: [text, sentence, review, tweet, ctx, goal]  # the whole input; beside a question, its context
  contexts: [context, contexts, retrieved_contexts, passage, paragraph, article, document, story, dialogue, input]
  questions: [prompt, question, query, problem, question_stem, user_input]
  pairs: [[premise, hypothesis], [sentence1, sentence2], [question1, question2]]
  conversations: [messages, conversations, conversation]
  options: [choices, options, endings, candidates, answer_choices, mc1_targets, target_scores]
  # The first that a row has is its reference, unless a later one competes with it.
  answers:
    [references, reference, ideal, target, targets, expected, expected_output, expected_answer, answer, answers,
     best_answer, completion, canonical_solution, response, output, solution, chosen, preferred_output, gold, gold_answer,
     correct_answer, correct_option, correct, ground_truth, final_answer, answerkey, answer_key, answer_idx,
     answer_index, cop, summary, highlights, ground_truths]
  labels: [label_text, label_name, label, gold_label, class, intent, sentiment, labels, intents, true_label]
  topics: [category, categories, tags, topics]  # labels beside a bare text, and not beside a question
  ratings: [score, rating, similarity, similarity_score, relatedness_score, stars, grade]
  several_labels: [labels, intents, categories, tags, topics]
  # How surely a name means the right answer, the surest first. The others may as well hold what a model wrote.
  certainty:
    - [references, reference, ideal, target, targets, expected, expected_output, expected_answer, gold, gold_answer,
       correct_answer, ground_truth, ground_truths, true_label]
    - [answer, answers, best_answer, final_answer]
    - [label_text, label_name, label, gold_label, labels]
  # In a field's name, these say that a person has checked it.
  checked: [correct, corrected, human, verified, revised, 'true']
  # Checks of a reply that we cannot apply.
  checks: [instruction_id_list, rubric, rubrics, criteria, checklist, checks, constraints, test_cases, input_output]
  # These say how an answer came about, or give wrong ones. They belong in no prompt.
  comments:
    [rejected, incorrect_answers, best_incorrect_answer, explanation, rationale, reasoning, reason, cot_content,
     non_preferred_output, mc2_targets, kwargs, challenge_test_list]
  # These may hold what a model once wrote.
  replies: [completion, response, output, reply, actual_output, prediction, generation]
  # A field with few values is asked about, unless a word of its name says that it only describes the row.
  descriptions:
    [category, categories, topic, topics, tag, tags, type, kind, group, subject, domain, task, source, dataset, split,
     lang, language, locale, difficulty, level, model, version, author, annotator, user, for]

# The first layout fits of which the rows have all `fields` and none of `without`. Its `answer_as` only breaks a tie.
# `inside` has the keys of objects whose fields count as the row's own. `pair` holds a prompt and its answer.
layouts:
  - name: ARC
    fields: [question.stem, question.choices]
    mapping: {prompt: [para, question.stem], options: question.choices}
  - name: COPA
    fields: [premise, question, choice1, choice2]
    mapping: {prompt: [premise, "What was the {question}?"], options: [choice1, choice2], answer_as: index0}
  - name: WinoGrande
    fields: [sentence, option1, option2]
    mapping: {answer_as: index1}
  - name: PIQA
    fields: [goal, sol1, sol2]
    mapping: {answer_as: index0}
  - name: HellaSwag
    fields: [ctx, endings]
    mapping: {answer_as: index0, unused: [ctx_a, ctx_b]}
  - name: Spider
    fields: [question, query]
    without: [answer, answers, reference, expected, output, response, label, target, ground_truth, context]
    mapping: {prompt: question, reference: query, unused: [sql, query_toks, query_toks_no_value, question_toks]}
  - name: Spider
    fields: [question, query, db_id]
    mapping: {prompt: [context, question], reference: query}
  - name: translation pairs
    fields: [translation]
    pair: translation
  - name: translation pairs
    fields: [source, target]
    without: [prompt, question, input, instruction, text, query, messages]
    mapping: {prompt: source, reference: target}
  - name: translation pairs
    fields: [src, tgt]
    mapping: {prompt: src, reference: tgt}
  - name: token tagging
    fields: [tokens, ner_tags]
    mapping: {prompt: tokens, sequence: ner_tags, unused: [pos_tags, chunk_tags]}
  - name: token tagging
    fields: ["tokens[0]", "tags[0]"]
    mapping: {prompt: tokens, sequence: tags}
  - name: token tagging
    fields: ["tokens[0]", "labels[0]"]
    mapping: {prompt: tokens, sequence: labels}
  - name: token tagging
    fields: [tokens, pos_tags]
    mapping: {prompt: tokens, sequence: pos_tags}
  - name: RAGAS
    fields: [user_input, retrieved_contexts]
    mapping:
      {prompt: [retrieved_contexts, user_input], reference: reference, unused: [response, reference_contexts]}
  - name: RAGAS
    fields: [user_input, reference_contexts]
    mapping: {prompt: [reference_contexts, user_input], context: reference_contexts, reference: reference}
  - name: RAGAS
    fields: [question, contexts, ground_truth]
    mapping: {reference: ground_truth, unused: answer}
  - name: RAGAS
    fields: [question, contexts, ground_truths]
    mapping: {reference: ground_truths, unused: answer}
  - name: DeepEval
    fields: [input, retrieval_context]
    mapping:
      {prompt: [context, retrieval_context, input], context: [context, retrieval_context], reference: expected_output}
  - name: Label Studio
    fields: [data, "annotations[0].result[].value.choices[]"]
    inside: [[data]]
    mapping: {labels: "annotations[0].result[].value.choices[]"}
    note: The first annotation of each task is its reference.
  - name: Label Studio
    fields: [data, "annotations[0].result[].value.labels[]"]
    inside: [[data]]
    mapping: {sequence: "annotations[0].result[?value.labels].value.{text: text, label: labels[0]}"}
    note: The spans in the first annotation of each task are its reference.
  - name: Label Studio
    fields: [data, "annotations[0].result[].value.text[]"]
    inside: [[data]]
    mapping: {reference: "annotations[0].result[].value.text[]"}
    note: The first annotation of each task is its reference.
  - name: BFCL
    fields: [question, function]
    mapping: {tools: function}
