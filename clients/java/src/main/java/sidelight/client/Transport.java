package sidelight.client;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MILLISECONDS;

import com.google.gson.JsonObject;
import com.google.gson.JsonParseException;
import com.google.gson.JsonParser;
import java.net.HttpURLConnection;
import java.net.URI;
import java.net.URLEncoder;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;
import java.time.Duration;
import java.util.Collection;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.StringJoiner;
import java.util.concurrent.CompletableFuture;
import java.util.function.Function;
import java.util.function.Supplier;
import javax.net.ssl.SSLContext;

/** Requests to one of several aggregators. No redirect or proxy is followed, so a token goes only to them. */
final class Transport {
  private static final Duration CONNECT_TIMEOUT = Duration.ofSeconds(5);
  private static final Map<Integer, String> PROXY_CODES =
      Map.of(429, "RESOURCE_EXHAUSTED", 502, "UNAVAILABLE", 503, "UNAVAILABLE", 504, "UNAVAILABLE");

  final List<String> addresses;
  final HttpClient http;
  final Duration retryFor;
  final Duration silence;
  /** The index of the address that the next call tries first. */
  volatile int preferred;
  private final Supplier<String> token;

  Transport(
      List<String> addresses, Supplier<String> token, SSLContext tls, Duration retryFor, Duration silence) {
    this.addresses = addresses;
    this.token = token;
    this.retryFor = retryFor;
    this.silence = silence;
    var builder = HttpClient.newBuilder()
        .version(HttpClient.Version.HTTP_1_1)
        .followRedirects(HttpClient.Redirect.NEVER)
        .proxy(HttpClient.Builder.NO_PROXY)
        .connectTimeout(CONNECT_TIMEOUT);
    http = (tls == null ? builder : builder.sslContext(tls)).build();
  }

  /** Gives a route's answer, which the aggregator may hold back for {@code wait}. No thread waits for it. */
  <T> CompletableFuture<T> call(
      String path, Supplier<Map<String, ?>> query, Duration wait, Function<JsonObject, T> decode) {
    var answer = new CompletableFuture<T>();
    var retry = new Retry(this, wait);
    new Runnable() {
      @Override
      public void run() {
        if (answer.isDone()) {
          return;
        }
        try {
          var request = request(retry.address(), path, query.get()).build();
          var exchange = http.sendAsync(request, BodyHandlers.ofString());
          answer.whenComplete((value, failure) -> exchange.cancel(true));
          exchange.thenApply(reply -> checked(reply.statusCode(), reply.body()))
              .orTimeout(wait.plus(silence).toMillis(), MILLISECONDS)
              .whenCompleteAsync((json, failure) -> {
                exchange.cancel(true);
                settle(json, failure);
              });
        } catch (RuntimeException failure) {
          answer.completeExceptionally(failure);
        }
      }

      private void settle(JsonObject json, Throwable failure) {
        try {
          if (failure == null) {
            answer.complete(decode.apply(json));
          } else if (!answer.isDone()) {
            CompletableFuture.delayedExecutor(retry.pauseMillis(failure), MILLISECONDS).execute(this);
          }
        } catch (RuntimeException last) {
          answer.completeExceptionally(last);
        }
      }
    }.run();
    return answer;
  }

  HttpRequest.Builder request(String address, String path, Map<String, ?> query) {
    var text = new StringJoiner("&", address + path + "?", "");
    query.forEach((name, values) -> {
      var list = values instanceof Collection ? (Collection<?>) values : Collections.singleton(values);
      for (Object value : list) {
        if (value != null) {
          text.add(URLEncoder.encode(name, UTF_8) + "=" + URLEncoder.encode(text(value), UTF_8));
        }
      }
    });
    var request = HttpRequest.newBuilder(URI.create(text.toString()));
    return token == null ? request : request.header("Authorization", "Bearer " + token.get());
  }

  private static String text(Object value) {
    return String.valueOf(value instanceof Duration ? ((Duration) value).toMillis() / 1000.0 : value);
  }

  static JsonObject checked(int status, String body) {
    if (status != HttpURLConnection.HTTP_OK) {
      throw refusal(status, body);
    }
    try {
      return JsonParser.parseString(body).getAsJsonObject();
    } catch (JsonParseException | IllegalStateException notAnObject) {
      throw notAnAggregator();
    }
  }

  static SidelightException notAnAggregator() {
    return new SidelightException("UNKNOWN", "the answer is not an aggregator's; check the address");
  }

  static SidelightException refusal(int status, String body) {
    if (status / 100 == 3) {
      return new SidelightException(
          "UNKNOWN", "it redirects, which is not followed; give the aggregator's address");
    }
    try {
      JsonObject error = JsonParser.parseString(body).getAsJsonObject().getAsJsonObject("error");
      return new SidelightException(error.get("code").getAsString(), error.get("message").getAsString());
    } catch (RuntimeException otherShape) {
      return new SidelightException(PROXY_CODES.getOrDefault(status, "UNKNOWN"),
          "HTTP " + status + " from something that is not an aggregator; check the address and any proxy");
    }
  }
}
