-- Stored calls, tokens and cost for each model; a total with an unknown part is NULL
WITH marked AS (
    -- A failed attempt that reports no usage adds nothing.
    SELECT *, coalesce(failed, false) AND input_tokens IS NULL AND output_tokens IS NULL AS is_free
    FROM model_calls
    WHERE (service, session_id) IN (FROM production)
)
SELECT
    model, count(*) AS calls,
    CASE WHEN bool_and(is_free OR input_tokens IS NOT NULL) THEN sum(input_tokens) END AS input_tokens,
    CASE WHEN bool_and(is_free OR output_tokens IS NOT NULL) THEN sum(output_tokens) END AS output_tokens,
    CASE WHEN bool_and(is_free OR cost_usd IS NOT NULL) THEN round(sum(cost_usd), 9) END AS cost_usd,
    count(*) FILTER (cost_usd IS NULL AND NOT is_free) AS unpriced_calls,
    round(sum(cost_usd), 9) AS at_least_usd
FROM marked
GROUP BY model
ORDER BY at_least_usd DESC NULLS LAST, calls DESC, model
